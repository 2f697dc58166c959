"""Unmodified `transformers` and `peft` models, on padded batches whose lengths differ by rank and step."""

import pytest
import torch
from support import MODES, against_eager, check, device
from support.models import tokens

VOCABULARY = 23
COMMON = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_positions=16, **SIZES, **COMMON))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(intermediate_size=12, num_key_value_heads=1, **SIZES, **COMMON))


def bert():
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(intermediate_size=12, max_position_embeddings=16, **SIZES, **COMMON))


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes, **COMMON))


def lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))


def padded_batch(step, rank):
    length = 5 + step + 2 * rank
    mask = torch.arange(length) < torch.tensor([[length], [length - 2]])
    text = (3 + tokens(step, rank, VOCABULARY - 3, 2, length)) * mask
    batch = {"input_ids": text, "attention_mask": mask.long(), "labels": text.masked_fill(~mask, -100)}
    batch = {name: value.to(device()) for name, value in batch.items()}
    for value in batch.values():  # or Dynamo would compile once for the first length and again for all others
        torch._dynamo.maybe_mark_dynamic(value, 1)
    return batch


def fine_tune(run):
    run.model.eval()  # the oracle can't draw each rank's dropout masks
    for step in range(3):
        run.mean(lambda rank, step=step: run.forward(**padded_batch(step, rank)).loss).backward()
        run.step()


CASES = [
    (model, stage, "inductor" if model is gpt2 and stage != 3 else "eager")
    for model in (gpt2, llama, bert, t5, lora)
    for stage in MODES
]


@pytest.mark.parametrize(("model", "stage", "compiler"), CASES)
def test_fine_tuning(ranks, model, stage, compiler):
    ranks.run(check, stage, fine_tune, model, compiler=compiler, bucket_mb=0.001)


@against_eager([2, 3], model=llama, compiler=None)
def test_gradient_checkpointing_and_generate(run):
    run.model.gradient_checkpointing_enable()
    for step in range(3):
        run.mean(lambda rank, step=step: run.model(**padded_batch(step, rank)).loss).backward()
        run.step()
    run.model.eval()
    prompt = padded_batch(0, run.rank)["input_ids"][:1]
    run.record("in step", run.model.generate(prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False))
    with run.gathered():
        run.record("alone", run.model.generate(prompt, max_new_tokens=2 + 3 * run.rank, do_sample=False))
