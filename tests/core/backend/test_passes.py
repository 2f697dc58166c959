"""The built-in passes, the operators' contracts, and users' passes."""

import pytest
import torch
from support import check, on_ranks, start, train
from support.models import Mlp

import deepcompile
from deepcompile._torch import ops
from deepcompile.experimental import register_pass


def op_counts(run):
    run.loss(0).backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run.loss(1).backward()
    return {event.key: event.count for event in profile.key_averages()}


@pytest.mark.parametrize("autocast", [False, True])
@on_ranks(world=1)
def test_weight_gradient_matmuls_write_into_their_slots(autocast):
    run = start(2)
    run.forward = torch.autocast(next(run.model.parameters()).device.type, torch.bfloat16, autocast)(run.forward)
    counts = op_counts(run)
    assert (counts["dc::reduce_grad_mm"], counts["dc::reduce_grad"]) == (2, 2)


@on_ranks(world=1)
def test_the_matmul_pass_can_be_switched_off():
    run = start(2)
    options = {"compiler": "eager", "disable_passes": ["matmul_into_slot"]}
    run.forward = torch.compile(run.model, backend="deepcompile", options=options)
    counts = op_counts(run)
    assert "dc::reduce_grad_mm" not in counts and counts["dc::reduce_grad"] == 4

    with pytest.raises(RuntimeError, match="disable_passes"):
        torch.compile(lambda x: x + 1, backend="deepcompile", options={"disable_passes": ["verify"]})(torch.ones(1))


@on_ranks(world=1)
def test_reduce_grad_returns_a_valid_alias_from_both_kernels():
    ops.load()
    seen = []

    def compare(grad):
        for result in (torch.ops.dc.reduce_grad(grad, 0), torch.ops.dc.sync_grad(grad)):
            assert result.untyped_storage()._cdata == grad.untyped_storage()._cdata
            assert (result.shape, result.stride(), result.dtype) == (grad.shape, grad.stride(), grad.dtype)
            seen.append(result.storage_offset())

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum())
        backward = staticmethod(lambda ctx, grad: compare(torch.ones(4, 3)[1:].t()))

    Probe.apply(torch.ones(3, 3, requires_grad=True)).backward()
    with torch._subclasses.FakeTensorMode():
        compare(torch.ones(4, 3)[1:].t())
    assert seen == [3] * 4


@on_ranks(world=1)
def test_reduce_grad_outside_a_backward_is_an_error():
    ops.load()
    with pytest.raises(RuntimeError, match="outside its graph's backward"):
        torch.ops.dc.reduce_grad(torch.ones(1), 0)


def clamp_reduced(limit):
    def clamp(module, context):
        for wait in module.graph.find_nodes(op="call_function", target=torch.ops.dc.wait_grad.default):
            with module.graph.inserting_after(wait):
                clamped = module.graph.call_function(torch.clamp, (wait, -limit, limit))
            wait.replace_all_uses_with(clamped, lambda user, clamped=clamped: user is not clamped)

    return clamp


@pytest.mark.parametrize("stage", [0, 2])
@on_ranks()
def test_a_users_pass_does_math_on_reduced_gradients(stage):
    def loop(run):
        if not run.is_oracle:
            register_pass(run.model, clamp_reduced(0.01))
        for step in range(3):
            run.loss(step).backward()
            if run.is_oracle:
                torch.nn.utils.clip_grad_value_(run.model.parameters(), 0.01)
            run.step()

    check(stage, loop)


def scale_local(factor):
    """Same source and name whatever the factor, so no hash of the function would tell two apart."""

    def scale(module, context):
        for reduce in module.graph.find_nodes(op="call_function", target=torch.ops.dc.reduce_grad.default):
            with module.graph.inserting_before(reduce):
                scaled = module.graph.call_function(torch.ops.aten.mul.Tensor, (reduce.args[0], factor))
            scaled.meta["val"] = reduce.meta["val"]
            reduce.update_arg(0, scaled)

    return scale


@pytest.mark.slow
@on_ranks(world=1)
def test_a_warm_cache_never_serves_another_pass():
    grads = {}
    for factor in (None, 2.0, 3.0):
        run = start(2, Mlp, compiler="inductor")
        if factor:
            register_pass(run.model, scale_local(factor))
        run.loss(0).backward()
        grads[factor] = deepcompile.full_grads(run.model)["first.weight"]
    for factor in (2.0, 3.0):
        torch.testing.assert_close(grads[factor], factor * grads[None])


@on_ranks(world=1)
def test_a_graph_is_not_shared_with_a_model_without_its_pass():
    with_pass, without = start(2), start(2)
    register_pass(with_pass.model, scale_local(2.0))
    train(with_pass, 1)
    with pytest.raises(RuntimeError, match="other passes"):
        without.loss(0)


@on_ranks(world=1)
def test_a_pass_that_returns_a_new_graph_is_refused():
    with pytest.raises(RuntimeError, match="in place"):
        register_pass(start(2).model, lambda module, context: torch.fx.GraphModule(module, torch.fx.Graph()))
