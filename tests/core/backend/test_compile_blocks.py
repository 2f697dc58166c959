"""compile_blocks() gives eager's results from one graph for each kind of block."""

import copy
import pickle

import pytest
from support import ALONE, assert_same, build, check, on_ranks, train
from support.models import Mlp, Stack

import deepcompile
from deepcompile._backend.records import records_of

QUICK = {"options": {"compiler": "eager"}}


def graphs(module):
    return len(records_of(list(module.parameters())))


@pytest.mark.parametrize(("model", "count"), [(Stack, 2), (Mlp, 1)])  # the first block's input needs no gradient
@pytest.mark.parametrize("stage", [ALONE, 3])
@on_ranks()
def test_plain_models(stage, model, count):
    def loop(run):
        if not run.is_oracle:
            assert deepcompile.compile_blocks(run.model, **QUICK) is run.model
        train(run)
        assert run.is_oracle or graphs(run.model) == count

    check(stage, loop, model, compiler=None)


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
