"""What can't be replayed is named, and runs plainly with the right result. Each remedy replays."""

import queue
import random

import pytest
import torch
from captured import calls, check_captured, replays, whole_step
from support import device, on_ranks, sgd
from support.optimizers import Preconditioned

import deepcompile

HERE = r"test_obstacles\.py:\d+ "


def never_replays(extra, warns, stage=2, count=8, **options):
    """`extra(run)` gives a function of the loss, which the step calls between backward and the update."""

    def loop(run, capture):
        random.seed(0)
        meddle = extra(run)

        @capture
        def step(x):
            loss = run.forward(x)
            loss.backward()
            meddle(loss.detach())
            run.optimizer.step()
            run.optimizer.zero_grad()
            return loss.detach()

        calls(run, step, count)

    run = check_captured(
        stage, loop, warns=warns(torch.distributed.get_rank()) if callable(warns) else warns, **options
    )
    assert replays(run.model) == 0
    return run


def nothing(run):
    return lambda loss: None


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks()
def test_item_on_one_rank(stage):
    def warns(rank):
        return rf"waits for the GPU at .*{HERE}.*loss\.item\(\)" if rank else "another rank could not record it"

    never_replays(lambda run: lambda loss: run.rank and loss.item(), warns, stage)


@on_ranks()
def test_item_in_the_middle_of_backward():
    def extra(run):
        run.model.blocks[1].linear.bias.register_hook(lambda grad: grad * (grad.abs().max().item() > 0))
        return lambda loss: None

    never_replays(extra, rf"waits for the GPU at .*{HERE}", 3, compiler=None)


@pytest.mark.gpu
@on_ranks()
def test_a_call_that_spoils_the_recording():
    never_replays(lambda run: lambda loss: torch.cuda.synchronize(), rf"{HERE}.*synchronize", 3)

    def in_backward(run):
        run.model.blocks[1].linear.bias.register_hook(lambda grad: torch.cuda.synchronize())
        return lambda loss: None

    never_replays(in_backward, rf"{HERE}.*synchronize", 3, compiler=None)
    torch.rand(3, device=device())
    assert replays(check_captured(3, lambda run, capture: calls(run, capture(whole_step(run)))).model) > 0


@on_ranks(world=1)
def test_a_scheduler_even_while_it_leaves_the_rate_alone():
    def extra(run):
        scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, 7)
        return lambda loss: scheduler.step()

    never_replays(extra, rf"steps a scheduler, at .*{HERE}.*scheduler\.step", count=10)


@on_ranks(world=1)
def test_a_schedule_by_hand():
    def extra(run):
        group = run.optimizer.param_groups[0]
        return lambda loss: group.update(lr=0.9 * group["lr"])

    never_replays(extra, "it changes the optimizer's lr")


@on_ranks(world=1)
def test_random_numbers_from_the_host():
    never_replays(lambda run: lambda loss: run.clip(random.random()), "random numbers on the host")


@on_ranks(world=1)
def test_state_that_is_replaced_and_not_edited():
    def extra(run):
        run.model.register_buffer("average", torch.zeros((), device=device()))
        return lambda loss: setattr(run.model, "average", 0.9 * run.model.average + loss)

    never_replays(extra, r"it changes Stack\.average", compiler=None)


@pytest.mark.gpu
@on_ranks(world=1)
def test_a_tensor_that_is_kept_out_of_sight():
    keep = queue.SimpleQueue().put
    never_replays(lambda run: lambda loss: keep(loss + 1), "keeps a tensor that it made")


@on_ranks(world=1)
def test_a_counter_that_steers_the_function():
    def loop(run, capture):
        count = 0

        @capture
        def step(x):
            nonlocal count
            run.forward(x).backward()
            count += 1
            if count % 10 == 0:
                run.optimizer.step()

        calls(run, step, 12)

    assert replays(check_captured(2, loop, warns=r"it changes count in step\(\)").model) == 0


class Counting(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                self.state[param]["count"] = count = self.state[param].get("count", 0) + 1
                param.sub_(param.grad, alpha=0.1 / count)


def with_the_step_outside(run, capture):
    backward = capture(lambda x: run.forward(x).backward())
    for number in range(8):
        backward(*run.batch(number, run.rank))
        run.step()


@pytest.mark.parametrize(
    ("optimizer", "options", "warns"),
    [
        (torch.optim.NAdam, {}, rf"NAdam\.step\(\), at .*{HERE}.* isn't capturable"),
        (Counting, {}, rf"Counting\.step\(\), at .*{HERE}.* keeps .*'count' on the host"),
        (torch.optim.AdamW, {"offload_optimizer": True}, rf"AdamW\.step\(\), at .*{HERE}.* has offloaded state"),
    ],
)
@on_ranks(world=1)
def test_updates_that_need_the_host(optimizer, options, warns):
    options = options | {"optimizer": lambda model: optimizer(model.parameters())}
    never_replays(nothing, warns, **options)
    assert replays(check_captured(2, with_the_step_outside, **options).model) >= 4


@on_ranks(world=1)
def test_weights_on_the_host():
    never_replays(nothing, "weights or activations on the host", stage=3, offload_params=True)


@on_ranks()
def test_owners_that_count_on_the_host():
    options = {"optimizer": lambda model: Preconditioned(model.parameters()), "compiler": None}
    never_replays(nothing, rf"Preconditioned\.step\(\), at .*{HERE}.* keeps .*'count' on the host", **options)
    assert replays(check_captured(2, with_the_step_outside, **options).model) >= 4


@pytest.mark.gpu
@on_ranks()
def test_a_capturable_optimizer_follows_a_rate_in_a_tensor():
    def nadam(model):
        return torch.optim.NAdam(model.parameters(), torch.tensor(0.01, device=device()), capturable=True)

    def loop(run, capture):
        step, schedule = capture(whole_step(run)), torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9)
        for number in range(8):
            calls(run, step, 1, number)
            schedule.step()

    assert replays(check_captured(3, loop, optimizer=nadam).model) >= 4


@on_ranks(world=1)
def test_a_schedule_that_an_optimizer_cannot_follow_is_explained():
    def loop(run, capture):
        step, schedule = capture(whole_step(run)), torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9)
        for number in range(32):
            calls(run, step, 1, number)
            schedule.step()

    check_captured(2, loop, optimizer=sgd, warns=r"lr \(group 0\) has changed.*optimizer\.step\(\) after the function")


@on_ranks(world=1)
def test_a_result_that_awaits_its_backward():
    def loop(run, capture):
        forward = capture(lambda x: run.forward(x))
        for number in range(8):
            forward(*run.batch(number, 0)).backward()
            run.step()

    check_captured(3, loop, warns="awaits a backward|keeps a tensor")


@on_ranks(world=1)
def test_an_iterator_inside():
    def loop(run, capture):
        batches, step = (run.batch(number, 0) for number in range(8)), whole_step(run)
        captured = capture(lambda: step(*next(batches)))
        for _ in range(8):
            run.record("loss", captured())

    check_captured(2, loop, warns="reads the iterator batches")


@on_ranks()
def test_debug_mode_runs_plainly():
    run = check_captured(3, lambda run, capture: calls(run, capture(whole_step(run))), debug=True)
    assert replays(run.model) == 0 and "because debug mode is on" in str(deepcompile.explain(run.model))
