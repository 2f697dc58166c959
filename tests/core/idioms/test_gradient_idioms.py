"""What a training loop may do to gradients. See docs/idioms.md."""

import gc
import weakref

import pytest
import torch
from support import (
    ALONE,
    TINY_BUCKET_MB,
    against_eager,
    assert_same,
    build,
    check,
    device,
    on_ranks,
    start,
    train,
)
from support.models import WIDTH, Mlp, Stack, tokens
from torch import nn


def each_grad(action):
    def apply(run):
        for parameter in run.model.parameters():
            if parameter.grad is not None:
                action(parameter)

    return apply


CLEARINGS = [
    lambda run: run.model.zero_grad(),
    lambda run: run.model.zero_grad(set_to_none=False),
    lambda run: run.optimizer.zero_grad(),
    lambda run: run.optimizer.zero_grad(set_to_none=False),
    lambda run: run.model.last.zero_grad(),
    each_grad(lambda p: setattr(p, "grad", None)),
    each_grad(lambda p: p.grad.zero_()),
    each_grad(lambda p: p.grad.data.zero_()),
    lambda run: None,
]


@against_eager([ALONE, 0, 2], bucket_mb=2 * TINY_BUCKET_MB)
def test_zero_grad(run):
    for step, clear in enumerate(CLEARINGS):
        run.loss(step).backward()
        clear(run)  # throws a backward away
        run.loss(step + 10).backward()
        run.record("gradient", run.grads())
        run.optimizer.step()
        clear(run)
        run.record("cleared", run.grads())
        run.optimizer.step()  # momentum moves a weight whose gradient is zero, but not one with none
        run.record("weight", run.weights())


@against_eager([ALONE, 0, 2])
def test_zero_grad_between_forward_and_backward(run):
    for step in range(3):
        loss = run.loss(step)
        run.optimizer.zero_grad()
        loss.backward()
        run.optimizer.step()
        run.record("gradient after the step", run.grads())
        run.record("weight", run.weights())


@against_eager([0, 2], bucket_mb=TINY_BUCKET_MB, compiler=None)
def test_stock_clipping(run):
    for step, norm_type in enumerate([2, 1, float("inf"), 2]):
        run.loss(step).backward()
        parameters = (run.model.last if step == 3 else run.model).parameters()
        norm = nn.utils.clip_grad_norm_(parameters, 0.01, norm_type, foreach=[None, False, True, None][step])
        assert type(norm) is torch.Tensor
        run.record("norm", norm)
        run.step()


@against_eager([2], compiler=None)
def test_clip_grad_value(run):
    for step in range(3):
        run.loss(step).backward()
        nn.utils.clip_grad_value_(run.model.parameters(), 0.01)
        run.step()


@against_eager([ALONE, 0, 2], bucket_mb=TINY_BUCKET_MB)
def test_scaling_gradients_in_place(run):
    for step in range(3):
        run.loss(step).backward()
        for parameter in run.model.parameters():
            parameter.grad /= 3
            parameter.grad.data.mul_(torch.tensor(2.0)).add_(0.01).clamp_(max=0.05)
        run.loss(step + 10).backward()
        run.step()


@against_eager([2], bucket_mb=TINY_BUCKET_MB, compiler=None)
def test_logging_gradient_norms(run):
    for step in range(3):
        run.loss(step).backward()
        grads = [parameter.grad for parameter in run.model.parameters()]
        run.record("shapes", [grad.shape for grad in grads])
        run.record("norms", torch.stack([grad.norm() for grad in grads]))
        run.record("data norms", torch.stack([grad.detach().data.norm(2) for grad in grads]))
        run.record("total", nn.utils.get_total_norm(grads))
        run.step()


@against_eager([0, 2, 3], bucket_mb=TINY_BUCKET_MB, compiler=None)
def test_other_reads_and_edits_of_a_gradient(run):
    for step in range(3):
        run.loss(step).backward()
        weight, bias = run.model.first.parameters()
        run.record("reads", {"row": weight.grad[0] * 1, "product": weight.grad.t() @ weight.grad})
        weight.grad[1:3] = 0
        weight.grad.add_(weight.detach(), alpha=0.1)
        bias.grad = bias.grad.flip(0) * 0.5
        run.model.last.bias.grad.data = bias.grad[:5].clone()
        run.step()


@pytest.mark.parametrize("stage", [ALONE, 0, 2])
@on_ranks()
def test_keeping_a_gradient_past_zero_grad(stage):
    run = start(stage)
    run.loss(0).backward()
    kept, expected = run.model.first.weight.grad, run.grads()["first.weight"].clone()
    run.step()
    run.loss(1).backward()
    if stage in (ALONE, 0):
        assert_same(kept, expected)
    else:
        with pytest.raises(RuntimeError, match="clone"):
            kept.sum()


@against_eager([0, 2])
def test_assigning_a_gradient(run):
    for step in range(3):
        if step != 1:
            run.loss(step).backward()
        bias = run.model.first.bias
        bias.grad = run.mean(lambda rank, bias=bias: torch.full(bias.shape, 1.0 + rank, device=bias.device))
        if step == 2:
            run.loss(step + 10).backward()
        run.step()


@pytest.mark.parametrize("stage", [ALONE, 0, 2])
@on_ranks()
def test_clearing_gradients_through_a_buffer_of_ones_own(stage):
    run, flat = start(stage), torch.zeros(10, device=device())
    run.model.first.bias.grad = flat[:7]
    run.loss(0).backward()
    run.optimizer.step()
    flat.zero_()
    with pytest.raises(RuntimeError, match=r"assigned to first\.bias\.grad has been edited"):
        run.loss(1).backward()


@against_eager([ALONE, 2, 3], bucket_mb=TINY_BUCKET_MB)
def test_tensor_hooks(run):
    train(run, 1)
    handle = run.model.first.weight.register_hook(lambda grad: 3 * grad.flip(0))
    train(run, 2)
    handle.remove()
    train(run, 1)


def local_grads(run, step):
    plain = build(Mlp)
    plain.load_state_dict(run.weights())
    plain(*run.batch(step, run.rank)).backward()
    return {name: parameter.grad for name, parameter in plain.named_parameters()}


@pytest.mark.parametrize("stage", [ALONE, 2])
@on_ranks()
def test_tensor_hooks_see_the_local_gradient(stage):
    run, seen = start(stage), []
    run.model.first.weight.register_hook(seen.append)
    for step in range(2):
        expected = local_grads(run, step)["first.weight"]
        run.loss(step).backward()
        run.step()
        assert len(seen) == step + 1
        assert_same(seen[-1], expected)


@against_eager([ALONE, 0, 2], bucket_mb=TINY_BUCKET_MB)
def test_post_accumulate_grad_hooks(run):
    norms = []

    def hook(parameter):
        norms.append(parameter.grad.norm())
        parameter.grad.mul_(0.5)

    run.model.first.weight.register_post_accumulate_grad_hook(hook)
    for step in range(3):
        run.loss(step).backward()
        run.model.last.bias.square().sum().backward()  # leaves the hooked parameter out
        run.step()
    run.record("norms", torch.stack(norms))


@pytest.mark.slow
@against_eager([ALONE, 3], model=Stack)
def test_module_hooks(run):
    first, second, third = run.model.blocks
    first.register_forward_hook(lambda module, args, output: output * module.linear.bias)
    second.register_forward_pre_hook(lambda module, args: (args[0] / 2,))
    third.register_full_backward_hook(lambda module, grad_input, grad_output: (grad_input[0] * 3,))
    train(run)


@against_eager([ALONE, 2, 3], bucket_mb=TINY_BUCKET_MB)
def test_backward_with_inputs(run):
    for step in range(3):
        run.loss(step).backward(inputs=[run.model.first.weight, run.model.last.bias])
        (x,) = run.batch(step, run.rank)
        run.forward(x.requires_grad_()).backward(inputs=[x])
        run.record("input's gradient", x.grad)
        run.step()


@against_eager([ALONE, 2, 3], bucket_mb=TINY_BUCKET_MB, inductor=[2])
def test_autograd_grad(run):
    names, parameters = zip(*run.model.named_parameters(), strict=True)
    for step in range(3):
        if step == 1:
            run.loss(step).backward()
        grads = torch.autograd.grad(run.forward(*run.batch(step + 10, run.rank)), parameters)
        run.record("untouched", run.grads())
        run.loss(step).backward()
        run.step()
        run.record("local", dict(zip(names, grads, strict=True)))


@against_eager([2, 3], compiler=None)
def test_a_gradient_penalty_in_eager_code(run):
    def penalised(x):
        loss = run.model(x.requires_grad_())
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return loss + 100 * slope.square().sum()

    for step in range(3):
        run.loss(step, penalised).backward()
        run.step()


@pytest.mark.parametrize("stage", [ALONE, 3])
@on_ranks()
def test_double_backward_through_a_compiled_graph(stage):
    run = start(stage)
    (x,) = run.batch(0, run.rank)
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        loss = run.forward(x.requires_grad_())
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()


@pytest.mark.parametrize("compiler", ["eager", None])
@pytest.mark.parametrize("stage", [0, 2])
@on_ranks()
def test_backward_with_create_graph(stage, compiler):
    with pytest.raises(RuntimeError, match=r"(?s)create_graph.*autograd\.grad"):
        start(stage, compiler=compiler).loss(0).backward(create_graph=True)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, WIDTH, sparse=True, padding_idx=0)
        self.head = nn.Linear(WIDTH, 2)

    def batch(self, step, rank):
        return (tokens(step, rank, 9, 7),)

    def forward(self, text):
        return self.head(self.embedding(text)).square().mean()


@against_eager([0, 3], model=Sparse, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1))
def test_sparse_gradients(run):
    train(run)


class Interrupted(Exception):
    pass


def interrupted_backward(run, step):
    """Backward runs through the last two blocks, then raises."""

    def interrupt(grad):
        raise Interrupted

    def forward(x):
        for index, block in enumerate(run.model.blocks):
            x = run.compile(block)(x)
            if index == 0:
                x.register_hook(interrupt)
        return x.square().mean()

    with pytest.raises(Interrupted):
        run.loss(step, forward).backward()


@pytest.mark.parametrize("owner", ["model", "optimizer"])
@against_eager([ALONE, 0, 3], model=Stack, bucket_mb=TINY_BUCKET_MB)
def test_zero_grad_after_an_exception_in_backward(run, owner):
    for step in range(3):
        if step == 2:
            run.loss(20).backward()
        interrupted_backward(run, step + 10)
        getattr(run, owner).zero_grad()
        run.loss(step).backward()
        run.step()


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks()
def test_going_on_after_an_exception_in_backward(stage):
    for go_on in (lambda run: run.optimizer.step(), lambda run: run.loss(0).backward()):
        run = start(stage, Stack, bucket_mb=TINY_BUCKET_MB)
        train(run, 1)
        interrupted_backward(run, 0)
        with pytest.raises(RuntimeError, match="zero_grad"):
            go_on(run)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [3])
@on_ranks()
def test_starting_over_after_an_exception_in_backward(stage):
    run = start(stage, Stack, bucket_mb=TINY_BUCKET_MB)
    train(run, 2)
    interrupted_backward(run, 0)
    weight = weakref.ref(run.model.blocks[0].linear.weight)
    if run.rank == 0:  # garbage collectors don't run in step
        run = None
        gc.collect()
    check(stage)
    del run
    gc.collect()
    assert weight() is None


@on_ranks()
def test_a_collective_on_a_sharded_gradient():
    plain, sharded = start(0), start(2)
    for run in (plain, sharded):
        run.loss(0).backward()
    before = plain.model.first.bias.grad.clone()
    torch.distributed.all_reduce(plain.model.first.bias.grad)
    torch.testing.assert_close(plain.model.first.bias.grad, 2 * before)
    with pytest.raises(RuntimeError, match="already averaged"):
        torch.distributed.all_reduce(sharded.model.first.bias.grad)


@against_eager([2, 3], compiler=None)
def test_whole_gradients_and_weights_under_inference_mode(run):
    run.loss(0).backward()
    with torch.inference_mode():
        run.record("gradient", run.grads())
        run.record("weight", run.weights())
