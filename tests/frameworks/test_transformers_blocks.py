"""compile_blocks() on models of `transformers` and `peft`."""

import copy

import pytest
import torch
from core.backend.test_blocks_that_differ import check_blocks
from core.backend.test_compile_blocks import QUICK, graphs
from support import (
    assert_same,
    build,
    check,
    device,
    on_ranks,
    start,
)
from support.pretrained import COMMON, decoder, encoder, experts, padded_batch, translator, with_lora

import deepcompile
from deepcompile._backend.records import records_of


def fine_tune(run, steps=3):
    for step in range(steps):
        run.mean(lambda rank, step=step: run.model(**padded_batch(step, rank)).loss).backward()
        run.step()


@pytest.mark.parametrize(
    ("model", "stage", "checkpointing", "settings"),
    [
        (decoder, 3, {"use_reentrant": False}, {}),
        (decoder, 2, {"use_reentrant": True}, QUICK),
        (encoder, 3, None, QUICK),
        (translator, 1, None, QUICK),
        (experts, 3, {"use_reentrant": False}, QUICK),
        (with_lora, 3, {"use_reentrant": False}, QUICK),
    ],
)
@on_ranks()
def test_transformers_models(model, stage, checkpointing, settings):
    def loop(run):
        if not run.is_oracle:
            deepcompile.compile_blocks(run.model, **settings)
        if checkpointing:
            run.model.gradient_checkpointing_enable(checkpointing)
        fine_tune(run, 2 if model is decoder and settings else 1)

    check(stage, loop, model, compiler=None)


@pytest.mark.parametrize("checkpointing", [False, True])
@on_ranks(world=1)
def test_blocks_compile_once_and_new_lengths_once_more(checkpointing):
    run = start(3, lambda: decoder(num_hidden_layers=10), compiler=None)
    deepcompile.compile_blocks(run.model, **QUICK)
    if checkpointing:
        run.model.gradient_checkpointing_enable()
    fine_tune(run, 1)
    assert graphs(run.model.model.layers) == graphs(run.model.lm_head) == 1
    fine_tune(run, 5)
    assert graphs(run.model.model.layers) == graphs(run.model.lm_head) == 2
    eager_path = dict(deepcompile.explain(run.model).sections)["Eager path"]
    assert eager_path.splitlines()[1:] == ["model.embed_tokens.weight"]


@on_ranks()
def test_generating_compiles_no_block():
    plain, run = build(decoder).eval(), start(2, decoder, compiler=None)
    deepcompile.compile_blocks(run.model, **QUICK).eval()
    options = {"inputs": padded_batch(0, 0)["input_ids"][:1], "min_new_tokens": 5, "max_new_tokens": 5}
    assert_same(run.model.generate(**options), plain.generate(**options))
    assert graphs(run.model.model.layers) == 0


@on_ranks(world=1)
def test_switching_adapters():
    peft = pytest.importorskip("peft")

    def model():
        adapted = with_lora(target_modules=["q_proj"], init_lora_weights=False)
        adapted.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
        return adapted

    def loop(run):
        for adapter in ("default", "other", "default"):
            run.model.set_adapter(adapter)
            with run.model.disable_adapter(), torch.no_grad():
                run.record("base", run.model(**padded_batch(0, 0)).loss)
            run.model(**padded_batch(0, 0)).loss.backward()
            run.step()

    check_blocks(loop, model)


def bart():
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"layers": 2, "ffn_dim": 8, "attention_heads": 1}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    return BartForConditionalGeneration(
        BartConfig(d_model=8, max_position_embeddings=8, dropout=0.0, **sizes, **COMMON)
    )


@pytest.mark.parametrize("model", [decoder, bart])
@on_ranks(world=1)
def test_training_on_a_prefixs_cache(model):
    def loop(run):
        text = padded_batch(0, 0)["input_ids"][:1]

        def call(part, **options):
            given = {"decoder_input_ids": part, "input_ids": text} if model is bart else {"input_ids": part}
            return run.model(**given, **options)

        run.record("outputs", len(call(text, return_dict=False)))
        if not run.is_oracle:
            unasked = call(text[:, :3]).past_key_values
            for use in (len, lambda cache: call(text[:, 3:], past_key_values=copy.deepcopy(cache))):
                with pytest.raises((RuntimeError, AttributeError), match="use_cache=True"):
                    use(unasked)
        cache = call(text[:, :3], use_cache=True).past_key_values
        call(text[:, 3:], past_key_values=cache).logits.square().mean().backward()
        run.step()

    check_blocks(loop, model)


@on_ranks(world=1)
def test_positions_that_start_again_are_masked_as_with_a_cache():
    def loop(run):
        text, positions = padded_batch(0, 0)["input_ids"][:1], torch.tensor([[0, 1, 2, 0, 1]], device=device())
        run.record("logits", run.model(text, position_ids=positions).logits)
        assert run.is_oracle or records_of(run.model.model.layers.parameters())

    check_blocks(loop, decoder)
