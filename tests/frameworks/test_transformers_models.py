"""Unmodified `transformers` and `peft` models, on padded batches whose lengths differ by rank and step."""

import pytest
import torch
from support import MODES, against_eager, assert_same, build, check, device, on_ranks, start
from support.models import tokens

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
    (model, stage, "inductor" if model is gpt2 and stage != 3 else "eager")
    for model in (gpt2, llama, bert, t5, lora)
    for stage in MODES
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


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_lora_layers_on_meta_start_as_peft_starts_them(stage):
    with torch.device("meta"):
        model = lora()
    deepcompile.prepare(model, None, zero_stage=stage, device=device())
    weights = deepcompile.full_state_dict(model)
    assert [value.any().item() for name, value in weights.items() if "lora_B" in name] == [False, False]
    assert all(value.std() > 0.1 for name, value in weights.items() if "lora_A" in name)
    assert all(value.std() < 0.1 for name, value in weights.items() if "base_layer" in name)


@on_ranks()
def test_meta_models_that_their_own_initialisers_would_get_wrong():
    from peft import IA3Config, get_peft_model

    with torch.device("meta"):
        edited, scaled = llama(), get_peft_model(llama(), IA3Config())
        torch.nn.init.zeros_(edited.lm_head.weight)
    for model in (edited, scaled):
        with pytest.raises(RuntimeError, match="Pass an init_fn"):
            deepcompile.prepare(model, None, device=device())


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
