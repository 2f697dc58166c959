"""A model built on the meta device gets its values shard by shard."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import Oracle, Subject, assert_same, assert_same_records, device, on_ranks, sgd, train
from support.models import Stack
from torch import nn

import deepcompile
from deepcompile._zero.registry import prepared_state


class Tied(Stack):
    def __init__(self):
        super().__init__(4)
        self.norm = nn.BatchNorm1d(3)
        self.blocks[3].linear.weight = self.blocks[0].linear.weight


def init(module):
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.3)
        nn.init.zeros_(module.bias)
        module.weight.data[0].mul_(2)
    elif isinstance(module, nn.BatchNorm1d):
        module.reset_parameters()
    elif isinstance(module, Tied):
        module.blocks[1].linear.weight.data.div_(3)  # a parent may rescale its children


def own_init(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


def on_meta(model=Tied):
    with torch.device("meta"):
        return model()


@pytest.mark.parametrize("init_fn", [init, None])
@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks()
def test_it_equals_a_plain_model_with_rank_0s_seed(stage, init_fn):
    plain = Tied().to(device())
    torch.manual_seed(0)
    plain.apply(init_fn or own_init)
    oracle = Oracle(plain, sgd(plain))

    model = on_meta()
    torch.manual_seed(dist.get_rank())
    run = Subject(model, sgd(model), stage, device=device(), init_fn=init_fn)
    assert model.blocks[3].linear.weight is model.blocks[0].linear.weight
    assert_same(run.weights(), plain.state_dict(), tolerance=0)
    train(oracle)
    train(run)
    assert_same_records(run, oracle)


@on_ranks()
def test_masters_get_full_precision_and_no_rank_holds_the_model():
    def checked_init(module):
        assert not any(type(param) is nn.Parameter for param in model.parameters())
        init(module)

    plain, model = Tied().to(device()), on_meta()
    torch.manual_seed(0)
    plain.apply(init)
    torch.manual_seed(0)
    deepcompile.prepare(
        model, sgd(model), zero_stage=3, param_dtype=torch.bfloat16, device=device(), init_fn=checked_init
    )
    state = prepared_state(model, "the test")
    assert state.runtime.peak_gathered_bytes < sum(bucket.nbytes for bucket in state.layout.buckets)
    assert_same(deepcompile.full_state_dict(model), plain.state_dict(), tolerance=0)


class Forgetful(Stack):
    def __init__(self):
        super().__init__(1)
        self.gate = nn.Parameter(torch.ones(3))
        self.register_buffer("positions", torch.arange(4))


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_a_tensor_left_uninitialised_is_named_and_the_model_stays_on_meta(stage):
    model = on_meta(Forgetful)
    with pytest.raises(RuntimeError, match=r"gate, positions stayed uninitialised.*init_fn"):
        deepcompile.prepare(model, sgd(model), zero_stage=stage, device=device())
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    with pytest.raises(ValueError, match="device="):
        deepcompile.prepare(model, sgd(model), zero_stage=stage)


@on_ranks()
def test_initialisers_under_param_dtype_at_stage_3():
    def prepare(init_fn):
        model = on_meta(lambda: nn.Linear(3, 3, bias=False))
        deepcompile.prepare(model, None, zero_stage=3, param_dtype=torch.bfloat16, device=device(), init_fn=init_fn)
        return deepcompile.full_state_dict(model)["weight"]

    values = torch.full((3, 3), 1 + 2**-12, device=device())
    assert_same(prepare(lambda module: setattr(module.weight, "data", values)), values, tolerance=0)
    with pytest.raises(NotImplementedError, match="Fill an fp32 tensor"):
        prepare(lambda module: nn.init.orthogonal_(module.weight))


class ZeroHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)
        nn.init.zeros_(self.head.weight)


class ThroughData(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)
        self.finish()

    def finish(self):
        self.head.weight.data.zero_()


class Replaced(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)
        self.head.weight = nn.Parameter(torch.zeros(3, 3))


class Copied(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = copy.deepcopy(nn.Linear(3, 3))
        nn.init.zeros_(self.head.weight)


class Rescaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 3)
        self.apply(self._init_weights)
        self.rescale()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.ones_(module.weight)
            nn.init.ones_(module.bias)

    def rescale(self):
        nn.init.zeros_(self.head.weight)


def zero_head(module):
    for param in module.parameters(recurse=False):
        nn.init.zeros_(param)


@on_ranks()
def test_a_constructor_that_does_more_than_the_initialisers_asks_for_init_fn():
    for kind in (ZeroHead, ThroughData, Replaced, Copied, Rescaled):
        model = on_meta(kind)
        with pytest.raises(RuntimeError, match=r"head\.weight.*Pass an init_fn"):
            deepcompile.prepare(model, None, device=device())
        deepcompile.prepare(model, None, device=device(), init_fn=zero_head)
        assert not model.head.weight.any()


class Resets(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.gain = nn.Linear(3, 3), nn.Parameter(torch.empty(3))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.head.weight)
        self.gain.data.fill_(1)


class Applies(Rescaled):
    def rescale(self):
        pass


@on_ranks()
def test_a_constructor_that_only_calls_the_initialisers_is_trusted():
    def several():
        stock = [nn.Transformer(4, 2, 1, 1, 4, batch_first=True), nn.LSTM(2, 2), nn.Embedding(3, 2, padding_idx=0)]
        return nn.ModuleList([Resets(), Applies(), *stock]).double()

    model = on_meta(several)
    deepcompile.prepare(model, None, device=device())
    assert model[0].head.weight.eq(1).all() and model[1].head.weight.eq(1).all()


@on_ranks()
def test_real_weights_beside_meta_ones_are_not_overwritten():
    model = on_meta(Resets)
    model.head = nn.Linear(3, 3, device=device())
    with pytest.raises(RuntimeError, match=r"head\.weight has values.*init_fn"):
        deepcompile.prepare(model, None, device=device())


@on_ranks()
def test_a_tie_between_layers_that_initialise_differently_gets_a_warning():
    model = on_meta(lambda: nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3)))
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match=r"0\.weight is tied.*init_fn"):
        deepcompile.prepare(model, None, device=device())


class Inherits(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)


class ResetsAgain(Inherits):
    def __init__(self):
        super().__init__()
        self.reset_parameters()


@on_ranks()
def test_an_edit_shows_after_a_chain_of_constructors():
    with torch.device("meta"):
        plain, edited = ResetsAgain(), ResetsAgain()
        nn.init.zeros_(edited.weight)
    deepcompile.prepare(plain, None, device=device())
    with pytest.raises(RuntimeError, match="weight was written to after"):
        deepcompile.prepare(edited, None, device=device())


class InALoop(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 3))
        for each in self.parameters():
            each.data *= 0


def with_a_replaced_weight():
    model = nn.Sequential(nn.Linear(3, 3))
    model[0].weight = nn.Parameter(torch.zeros(3, 3))
    return model


def with_a_teacher():
    student = nn.Linear(3, 3)
    return nn.ModuleList([student, copy.deepcopy(student)])


@pytest.mark.parametrize("make", [InALoop, with_a_replaced_weight, with_a_teacher])
@on_ranks()
def test_loops_replacements_and_copies_need_an_init_fn(make):
    with torch.device("meta"):
        model = make()
    with pytest.raises(RuntimeError, match="Pass an init_fn"):
        deepcompile.prepare(model, None, device=device())
    deepcompile.prepare(model, None, device=device(), init_fn=own_init)


@on_ranks()
def test_torchs_stack_of_copies_gets_a_warning():
    with torch.device("meta"):
        stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2)
        model = nn.Sequential(nn.Embedding(3, 4), stack)
    with pytest.warns(UserWarning, match="TransformerEncoder.*init_fn"):
        deepcompile.prepare(model, None, device=device())
