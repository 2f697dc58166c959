"""Unmodified `transformers` and `peft` models, on padded batches whose lengths differ by rank and step."""

import pytest
import torch
import torch.distributed as dist
from core.zero.test_raw_storage import NO_MEMORY
from support import (
    ALONE,
    Oracle,
    Subject,
    against_eager,
    assert_same,
    assert_same_records,
    build,
    check,
    device,
    on_ranks,
    sgd,
    start,
)
from support.models import tokens
from support.pretrained import decoder, tied, with_lora

import deepcompile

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
    (gpt2, 2, "inductor"),
    (llama, ALONE, "eager"),
    (llama, 0, "eager"),
    (bert, 3, "eager"),
    (t5, 1, "eager"),
    (lora, 3, "eager"),
]


@pytest.mark.parametrize(("model", "stage", "compiler"), CASES)
def test_fine_tuning(ranks, model, stage, compiler):
    ranks.run(check, stage, fine_tune, model, compiler=compiler, bucket_mb=0.001)


def experts():
    from transformers import Glm4MoeConfig, Glm4MoeForCausalLM

    routing = {"moe_intermediate_size": 8, "n_routed_experts": 2, "num_experts_per_tok": 2, "first_k_dense_replace": 0}
    sizes = SIZES | {"hidden_size": 16, "num_key_value_heads": 1}
    model = Glm4MoeForCausalLM(Glm4MoeConfig(**routing, **sizes, **COMMON))
    model._keep_in_fp32_modules_strict = {*model._keep_in_fp32_modules_strict, "gate.weight"}  # which 5.17 leaves out
    return model


def t5_with_lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(t5(), LoraConfig(r=2, target_modules=["q", "wo"]))


@pytest.mark.parametrize(
    ("model", "dtype", "marked", "stage", "compiler"),
    [
        (t5, torch.float16, ".wo.", 0, None),
        (t5, torch.bfloat16, "nothing", 1, None),
        (t5_with_lora, torch.float16, ".wo.", 2, None),
        (experts, torch.bfloat16, ".gate.", 3, "eager"),
    ],
)
@on_ranks()
def test_parameters_that_transformers_marks_stay_in_fp32(model, dtype, marked, stage, compiler):
    run = start(stage, model, compiler=compiler, param_dtype=dtype)
    for name, param in run.model.named_parameters():
        assert param.dtype == (torch.float32 if marked in name else dtype), name
    run.model.eval()
    loss = run.forward(**padded_batch(0, run.rank)).loss
    assert_same(
        loss.float(), build(model).eval()(**padded_batch(0, run.rank)).loss, tolerance=4 * torch.finfo(dtype).eps
    )
    loss.backward()
    run.step()


@against_eager([3], model=llama, compiler=None)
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


@on_ranks(cpu=True)
def test_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    folder = tmp_path / "base"
    build(lambda: decoder(hidden_size=64, intermediate_size=64)).save_pretrained(folder)
    dist.barrier()

    def make():
        four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return with_lora(AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits)).train()

    plain, model = build(make), build(make)
    oracle, run = Oracle(plain, sgd(plain)), Subject(model, sgd(model), 3, None)
    deepcompile.compile_blocks(model, options={"compiler": "eager"})
    for each in (oracle, run):
        each.mean(lambda rank, each=each: each.model(**padded_batch(0, rank)).loss).backward()
        each.step()
    assert_same_records(run, oracle)
    deepcompile.save(tmp_path / "saved", model, run.optimizer)
    again = Subject(fresh := build(make), sgd(fresh), 2, None)
    deepcompile.load(tmp_path / "saved", fresh, again.optimizer)
    assert_same(again.weights(), run.weights(), tolerance=0)


@pytest.mark.parametrize("stage", [0, 2])
@on_ranks()
def test_resizing_embeddings_after_prepare(stage):
    model = build(tied)
    run = Subject(model, sgd(model), stage, None)
    torch.manual_seed(0)
    model.resize_token_embeddings(40, mean_resizing=False)
    with pytest.raises(RuntimeError):
        run.forward(**padded_batch(0, run.rank)).loss.backward()
        run.optimizer.step()


@on_ranks()
def test_save_pretrained(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=11, n_positions=4, n_embd=8, n_layer=1, n_head=2)
    run = start(3, lambda: GPT2LMHeadModel(config), compiler=None)
    if run.rank == 0:
        with pytest.raises(RuntimeError, match=NO_MEMORY):
            run.model.save_pretrained(tmp_path)
    with run.gathered():
        if run.rank == 0:
            run.model.save_pretrained(tmp_path)
    assert_same(dict(GPT2LMHeadModel.from_pretrained(tmp_path).state_dict()), run.weights())
