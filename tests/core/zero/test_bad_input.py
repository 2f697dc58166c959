"""Bad input gets an error that names it, on every rank, and leaves the model as it was."""

import contextlib
import copy
import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import (
    Oracle,
    Subject,
    against_eager,
    assert_same,
    assert_same_records,
    build,
    check,
    compiled,
    device,
    on_ranks,
    sgd,
    snapshot,
    start,
    train,
)
from support.models import Mlp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import deepcompile

REFUSAL = (ValueError, TypeError, RuntimeError)


@contextlib.contextmanager
def refused(match, model, optimizer):
    def identities():
        held = [p for group in optimizer.param_groups for p in group["params"]]
        return [(id(p), type(p), p.requires_grad) for p in [*model.parameters(), *held]]

    before, weights = identities(), snapshot(model.state_dict())
    with pytest.raises(REFUSAL, match=match):
        yield
    assert identities() == before
    assert_same(snapshot(model.state_dict()), weights, tolerance=0)


def assert_trains(model, optimizer):
    plain = build(Mlp)
    oracle, subject = Oracle(plain, sgd(plain)), Subject(model, optimizer, 2)
    train(oracle)
    train(subject)
    assert_same_records(subject, oracle)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("zero_stage", 4),
        ("zero_stage", "2"),
        ("zero_stage", True),
        ("zero_stag", 2),
        ("param_dtype", torch.int8),
        ("param_dtype", "bf16"),
        ("cast_inputs", "no"),
        ("keep_fp32", "last"),
        ("keep_fp32", ["last", "firs"]),
        ("keep_fp32", [nn.Linear]),
        ("reduce_dtype", torch.int32),
        ("bucket_mb", 0),
        ("bucket_mb", -1.0),
        ("bucket_mb", float("nan")),
        ("bucket_mb", "25"),
        ("process_group", "world"),
        ("grad_transform", 0.5),
        ("init_fn", 3),
    ],
    ids=str,
)
@on_ranks()
def test_a_wrong_option(option, value):
    model = build(Mlp, seed=dist.get_rank())
    optimizer = sgd(model)
    with refused(option, model, optimizer):
        deepcompile.prepare(model, optimizer, **{option: value})
    assert_trains(model, optimizer)


DIFFERENCES = {
    "shape": (lambda model: setattr(model, "last", nn.Linear(7, 4, device=device())), "last.weight"),
    "dtype": (lambda model: model.last.double(), "last.weight"),
    "extra": (lambda model: setattr(model, "extra", nn.Linear(1, 1, device=device())), "extra"),
    "frozen": (lambda model: model.last.bias.requires_grad_(False), "last.bias"),
    "buffer": (lambda model: model.register_buffer("table", torch.ones(2, device=device())), "table"),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
@on_ranks()
def test_models_that_differ_between_ranks(difference):
    change, name = DIFFERENCES[difference]
    model = build(Mlp, seed=dist.get_rank())
    if dist.get_rank() == 1:
        change(model)
    optimizer = sgd(model)
    for stage in (0, 3):
        with refused(name, model, optimizer):
            deepcompile.prepare(model, optimizer, zero_stage=stage, param_dtype=torch.bfloat16)


@pytest.mark.parametrize("option", ["zero_stage", "bucket_mb"])
@on_ranks()
def test_options_that_differ_between_ranks(option):
    model = build(Mlp)
    optimizer = sgd(model)
    with refused(option, model, optimizer):
        deepcompile.prepare(model, optimizer, **{option: 1 + dist.get_rank()})
    assert_trains(model, optimizer)


@on_ranks()
def test_an_optimizer_that_holds_parameters_of_another_model():
    model = build(Mlp, seed=dist.get_rank())
    optimizer = torch.optim.SGD([*model.parameters(), *build(Mlp).last.parameters()], lr=0.1)
    with refused(r"(?s)optimizer.*model", model, optimizer):
        deepcompile.prepare(model, optimizer, zero_stage=3, param_dtype=torch.bfloat16)
    assert_trains(model, sgd(model))


@on_ranks()
def test_arguments_of_the_wrong_kind():
    model = build(Mlp)
    optimizer = sgd(model)
    with refused("model", model, optimizer):
        deepcompile.prepare(optimizer, model)
    with refused("optimizer", model, optimizer):
        deepcompile.prepare(model, torch.optim.lr_scheduler.StepLR(optimizer, 1))


@on_ranks()
def test_a_lazy_module_that_has_not_run():
    with pytest.raises(REFUSAL, match=r"(?s)weight.*(forward|run)"):
        deepcompile.prepare(nn.LazyLinear(3, device=device()), None)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_prepare_called_twice(stage):
    plain = build(Mlp)
    oracle, run = Oracle(plain, sgd(plain)), start(stage, compiler=None)
    for again in (run.model, compiled(run.model), run.model.first, nn.Sequential(run.model)):
        with pytest.raises(REFUSAL, match="already"):
            deepcompile.prepare(again, None, zero_stage=stage)
    train(oracle)
    train(run)
    assert_same_records(run, oracle)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks()
def test_a_second_prepare_adds_an_optimizer(stage):
    plain = build(Mlp)
    oracle, run = Oracle(plain, sgd(plain)), start(stage, optimizer=lambda model: None, compiler=None)
    for _ in range(2):
        oracle.optimizer, run.optimizer = sgd(plain), sgd(run.model)
        with pytest.raises(REFUSAL, match=f"same options again: zero_stage={stage}"):
            deepcompile.prepare(run.model, run.optimizer, zero_stage=3 - stage)
        deepcompile.prepare(run.model, run.optimizer, zero_stage=stage)
        train(oracle)
        train(run)
    assert_same_records(run, oracle)


@on_ranks()
def test_a_model_in_ddp():
    wrapped = DistributedDataParallel(build(Mlp))
    optimizer = sgd(wrapped)
    with refused("DDP", wrapped, optimizer):
        deepcompile.prepare(wrapped, optimizer)
    with pytest.raises(RuntimeError, match="DDP"):
        deepcompile.prepare(wrapped.module, optimizer, zero_stage=3)


def ddp_before_prepare(stage, compiler):
    model = build(Mlp)
    wrapped = DistributedDataParallel(compiled(model) if compiler else model)
    with mock.patch("gc.get_objects", side_effect=AssertionError("prepare() walked the heap")):
        return Subject(model, sgd(model), stage), wrapped


def ddp_after_prepare(stage, compiler):
    run = start(stage, compiler=compiler)
    return run, DistributedDataParallel(run.forward)


@pytest.mark.parametrize("wrap", [ddp_before_prepare, ddp_after_prepare])
@pytest.mark.parametrize(("stage", "compiler"), [(0, None), (2, "eager"), (3, None)])
@on_ranks()
def test_ddp_around_a_prepared_model_raises_by_the_first_step(stage, compiler, wrap):
    with pytest.raises(RuntimeError, match="DDP"):
        run, wrapped = wrap(stage, compiler)
        run.loss(0, wrapped).backward()
        run.optimizer.step()


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_fsdp_after_prepare(stage):
    run = start(stage, compiler=None)
    DistributedDataParallel(copy.deepcopy(run.model))  # a copy is not prepared, so it may be wrapped
    fully_shard(run.model.last, mesh=init_device_mesh(device().type, (2,)))
    run.loss(0).backward()
    with pytest.raises(RuntimeError, match="Remove FSDP"):
        run.optimizer.step()


@on_ranks()
def test_the_remedy_for_adapters_added_late():
    run = start(3, compiler=None)
    train(run, 1)
    with pytest.raises(RuntimeError, match=r"adapters.*full_state_dict.*new model"):
        deepcompile.prepare(run.model, None)

    def adapted():
        model = Mlp()
        model.load_state_dict(run.weights())
        model.last = nn.Sequential(model.last, nn.Linear(5, 5))
        return model

    check(3, model=adapted, compiler=None)


OVERLAPS = {
    "a slice": lambda model, weight: setattr(model, "other", nn.Parameter(weight[2:])),
    "a column": lambda model, weight: setattr(model, "other", nn.Parameter(weight[:, 1])),
    "a buffer": lambda model, weight: model.register_buffer("other", weight[1]),
    "an attribute": lambda model, weight: setattr(model, "other", weight.t()),
    "in a list": lambda model, weight: setattr(model, "other", [weight[-1, -1]]),
}


@on_ranks()
def test_a_parameter_that_overlaps_another_tensor():
    for place, overlap in itertools.product((device(), "meta"), OVERLAPS.values()):
        model = Mlp().to(place)
        overlap(model, model.first.weight.data)
        with pytest.raises(ValueError, match=r"(other and first.weight|first.weight and other).*same memory"):
            deepcompile.prepare(model, None, device=device())


@on_ranks()
def test_parameters_side_by_side_in_one_storage():
    def sliced():
        model, flat = build(Mlp), torch.randn(8, 13, device=device())
        model.first.weight, model.last.weight = nn.Parameter(flat[:7, :6]), nn.Parameter(flat[:5, 6:])
        model.first.bias, model.last.bias = nn.Parameter(flat[7, :7]), nn.Parameter(flat[7, 7:12])
        return model

    check(2, model=sliced, compiler=None)
    deepcompile.prepare(nn.utils.spectral_norm(nn.Linear(3, 3, device=device())), None)  # its `weight` is an alias


@on_ranks(cpu=True)
def test_share_memory_at_stage_3():
    run = start(3, compiler=None)
    with pytest.raises(RuntimeError, match=r"share_memory.*deepcopy"):
        run.model.share_memory()
    shared = copy.deepcopy(run.model).share_memory()
    assert shared.first.weight.is_shared()
    assert_same(shared.state_dict(), run.weights())


@against_eager([0, 2], compiler=None)
def test_share_memory_between_steps(run):
    train(run, 1)
    run.model.share_memory()
    train(run, 2)
    assert run.model.first.weight.is_shared()


@on_ranks()
def test_a_model_in_fsdp():
    model = build(Mlp)
    fully_shard(model.last, mesh=init_device_mesh(device().type, (2,)))
    with pytest.raises(REFUSAL, match=r"FSDP|fully_shard"):
        deepcompile.prepare(model, sgd(model))
    assert type(model.first.weight) is nn.Parameter


@on_ranks()
def test_full_grads_of_a_model_that_nothing_reduces():
    model = build(Mlp)
    model(model.batch(0, 0)[0].to(device())).backward()
    with pytest.raises(RuntimeError, match=r"first\.weight.*prepare"):
        deepcompile.full_grads(model)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"options": {"compiler": "tvm"}}, "tvm"),
        ({"options": {"no_such_option": 1}}, "no_such_option"),
        ({"mode": "reduce-overhead"}, "reduce-overhead"),
    ],
    ids=str,
)
@on_ranks(world=1)
def test_a_wrong_argument_to_torch_compile(arguments, name):
    run = start(2)
    with pytest.raises(REFUSAL, match=name):
        run.loss(0, torch.compile(run.model, backend="deepcompile", **arguments)).backward()


@on_ranks(world=1, group=False)
def test_a_launcher_but_no_process_group():
    os.environ["WORLD_SIZE"] = "2"
    model = build(Mlp)
    loss = compiled(model)(model.batch(0, 0)[0].to(device()))
    with pytest.raises(RuntimeError, match="init_distributed"):
        loss.backward()
