"""`backend="deepcompile"` without `prepare`: on its own, and inside DDP or FSDP."""

import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import (
    ALONE,
    Oracle,
    against_eager,
    assert_same,
    build,
    check,
    compiled,
    device,
    on_ranks,
    sgd,
    start,
    train,
)
from support.models import Heads, Mlp, Stack
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

UNREDUCED = r"gradient of blocks\.0\.linear\.weight.*prepare"


@pytest.mark.parametrize("stage", [ALONE, 0])
@on_ranks()
def test_grad_is_a_plain_tensor(stage):
    run = start(stage)
    run.loss(0).backward()
    assert {type(p.grad) for p in run.model.parameters()} == {torch.Tensor}


@on_ranks(world=1, group=False)
def test_one_process_with_no_group():
    model, plain = build(Mlp), build(Mlp)
    x = model.batch(0, 0)[0].to(device())
    compiled(model)(x).backward()
    plain(x).backward()
    assert_same(*({name: p.grad for name, p in m.named_parameters()} for m in (model, plain)))


@on_ranks()
def test_ranks_that_start_from_different_weights():
    model = build(Mlp, seed=dist.get_rank())
    run = Oracle(model, sgd(model))
    with pytest.raises(RuntimeError, match=r"(?s)the ranks start from different models.*first\.weight.*prepare"):
        compiled(model)(*run.batch(0, run.rank)).backward()


@on_ranks(fresh=True)
def test_ranks_that_use_different_parameters_match_or_are_sent_to_prepare():
    check(ALONE, model=Heads)  # one module holds them all
    own_head = [build(Mlp, seed) for seed in range(2)][dist.get_rank()]  # no module holds both
    with pytest.raises(RuntimeError, match=r"(?s)the ranks start from different models.*deepcompile\.prepare\(\)"):
        compiled(own_head)(torch.ones(2, 6, device=device())).backward()


def ddp_inside(model):
    return compiled(DistributedDataParallel(model))


def ddp_outside(model):
    return DistributedDataParallel(compiled(model))


def shard(model):
    mesh = init_device_mesh(device().type, (2,))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    return model


def fsdp_inside(model):
    return compiled(shard(model))


def fsdp_outside(model):
    for block in model.blocks:
        block.compile(backend="deepcompile", options={"compiler": "eager"})
    return shard(model)


@pytest.mark.parametrize("wrap", [ddp_inside, ddp_outside, fsdp_inside, fsdp_outside])
@on_ranks()
def test_a_wrapper_keeps_the_reduction_to_itself(wrap):
    plain, model = build(Stack), build(Stack)
    oracle = Oracle(plain, sgd(plain))
    train(oracle)
    forward = wrap(model)
    optimizer = sgd(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, (_, expected) in enumerate(oracle.records[::2]):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
                forward(*oracle.batch(step, oracle.rank)).backward()
            grads = {name: p.grad for name, p in model.named_parameters()}
            if "fsdp" in wrap.__name__:
                grads = {name: grad.full_tensor() for name, grad in grads.items()}
            assert_same(grads, expected)
            optimizer.step()
            optimizer.zero_grad()
    assert len([warning for warning in caught if "deepcompile" in str(warning.message)]) == 1
    if "ddp" in wrap.__name__:  # a second average would change no value
        assert len([event for event in trace.events() if event.name.startswith("c10d::")]) == 1


@on_ranks()
def test_an_eager_head_on_a_frozen_compiled_backbone_is_named():
    model = build(Mlp)
    backbone = compiled(model.first.requires_grad_(False))
    optimizer = torch.optim.SGD(model.last.parameters(), lr=0.1)
    model.last(backbone(torch.ones(2, 6, device=device()))).sum().backward()
    with pytest.raises(RuntimeError, match=r"last\.weight.*prepare"):
        optimizer.step()


class BreaksInItsLoop(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block.linear(x)
            torch._dynamo.graph_break()
        return x.sum()


@pytest.mark.parametrize("way", ["torch.compile", "Module.compile", "forward", "function"])
@on_ranks()
def test_a_model_of_which_no_graph_holds_a_parameter(way):
    forward = model = build(BreaksInItsLoop)
    if way == "Module.compile":
        model.compile(backend="deepcompile")
    elif way == "forward":
        model.forward = compiled(model.forward)
    else:
        forward = compiled(model if way == "torch.compile" else model.forward)
    forward(torch.ones(2, 6, device=device())).backward()
    told = (
        pytest.warns(UserWarning, match=UNREDUCED)
        if way == "function"
        else pytest.raises(RuntimeError, match=UNREDUCED)
    )
    with told:
        sgd(model).step()


@against_eager([ALONE, 2])
def test_equal_parameters_and_models_keep_their_own_gradients(run):
    loose = [torch.nn.Parameter(torch.ones((), device=device())) for _ in range(8)]
    twins = [torch.nn.PReLU(device=device()) for _ in range(8)]

    def loss(x):
        value = run.forward(x)
        for number, (scale, twin) in enumerate(zip(loose, twins, strict=True)):
            value = value + (number + 1) * (scale * x.mean() + twin(x).mean())
        return value

    run.loss(0, loss).backward()  # autograd is done with these before it reaches the compiled graph
    run.record("gradient", {number: p.grad for number, p in enumerate([*loose, *(twin.weight for twin in twins)])})


@on_ranks()
def test_a_hook_that_ran_before_the_first_compiled_backward():
    model = build(Stack)
    model.blocks[1].linear.bias.register_post_accumulate_grad_hook(lambda p: None)
    with pytest.raises(RuntimeError, match=r"hook on blocks\.1\.linear\.bias.*prepare"):
        model.blocks[1](compiled(model.blocks[0])(torch.ones(6, device=device()))).sum().backward()


@against_eager([ALONE], model=Stack)
def test_ddp_around_one_block_leaves_the_others_to_the_backend(run):
    first, *others = run.model.blocks
    if not run.is_oracle:
        first = run.model.blocks[0] = DistributedDataParallel(first)
    rest = run.compile(lambda x: others[1](others[0](x)).square().mean())
    run.loss(0, lambda x: rest(first(x))).backward()
    run.record("gradient", dict(enumerate(p.grad for p in run.model.parameters())))


def frozen_heap(run):
    gc.freeze()  # as servers and data loaders do before they fork
    train(run)
    assert gc.get_freeze_count() > 0


@pytest.mark.slow
@on_ranks()
def test_a_frozen_heap_hides_no_model():
    check(ALONE, frozen_heap, model=Heads)  # each rank's graph shows other parameters, so their module must be found


@pytest.mark.slow
@pytest.mark.parametrize("stage", [3])
@on_ranks()
def test_a_prepared_model_needs_no_search_of_the_heap(stage):
    with mock.patch("gc.get_objects", side_effect=AssertionError):
        train(start(stage, Heads))
