"""compile_blocks() gives eager's results from one graph for each kind of block."""

import copy
import pickle

import pytest
from support import MODES, assert_same, build, check, on_ranks, start, train
from support.models import Mlp, Stack
from support.pretrained import decoder, encoder, experts, padded_batch, translator, with_lora

import deepcompile
from deepcompile._backend.records import records_of

QUICK = {"options": {"compiler": "eager"}}


def graphs(module):
    return len(records_of(list(module.parameters())))


def fine_tune(run, steps=3):
    for step in range(steps):
        run.mean(lambda rank, step=step: run.model(**padded_batch(step, rank)).loss).backward()
        run.step()


@pytest.mark.parametrize(("model", "count"), [(Stack, 2), (Mlp, 1)])  # the first block's input needs no gradient
@pytest.mark.parametrize("stage", MODES)
@on_ranks()
def test_plain_models(stage, model, count):
    def loop(run):
        if not run.is_oracle:
            assert deepcompile.compile_blocks(run.model, **QUICK) is run.model
        train(run)
        assert run.is_oracle or graphs(run.model) == count

    check(stage, loop, model, compiler=None)


@pytest.mark.parametrize(
    ("model", "stage", "checkpointing", "settings"),
    [
        (decoder, 3, {"use_reentrant": False}, {}),
        (decoder, 2, {"use_reentrant": True}, QUICK),
        (encoder, 3, None, QUICK),
        (translator, 1, None, QUICK),
        (experts, 3, None, QUICK),
        (experts, 2, {"use_reentrant": False}, QUICK),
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
        fine_tune(run, 3 if settings else 1)

    check(stage, loop, model, compiler=None)


@pytest.mark.parametrize("checkpointing", [False, True])
@on_ranks()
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
def test_a_copy_runs_on_its_own_weights():
    model = deepcompile.compile_blocks(build(Stack), **QUICK)
    x = model.batch(0, 0)[0].to(model.blocks[0].linear.weight.device)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.load_state_dict(build(Stack, seed=1).state_dict())
        assert_same(twin(x), build(Stack, seed=1)(x))
        assert_same(deepcompile.compile_blocks(twin, **QUICK)(x), build(Stack, seed=1)(x))
    assert_same(model(x), build(Stack)(x))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"backend": "inductor"}, "Leave that keyword out"), ({"mode": "reduce-overhead"}, "CUDA graphs")],
)
def test_keywords_are_checked_at_once(keywords, message):
    with pytest.raises(ValueError, match=message):
        deepcompile.compile_blocks(Stack(), **keywords)
