"""A captured function gives the function's own results, and does replay. On a CPU, support/tape.py plays the graph."""

import dataclasses
import os
import subprocess
import sys
from collections import UserDict
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from captured import calls, check_captured, has_adam, reasons, replays, whole_step
from support import ALONE, STAGES, assert_same, device, on_ranks, start
from support.models import WIDTH, Decoder, Heads, Stack, randn
from support.tape import replaying
from torch.utils.checkpoint import checkpoint

import deepcompile
from deepcompile import _hooks
from deepcompile._features.budget.planner import Planner
from deepcompile._features.capture.decision import MOST_GRAPHS


def long_job(stage, folder, **options):
    def loop(run, capture):
        schedule = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda n: 1 / (1 + n / 10) if has_adam() else 1)

        @capture
        def step(batches):
            losses = []
            for batch in batches:
                with run.no_sync() if batch is not batches[-1] else torch.enable_grad():
                    losses.append(run.forward(*batch))
                    losses[-1].backward()
            norm = run.clip(0.5)
            run.optimizer.step()
            run.optimizer.zero_grad()
            return {"loss": sum(losses).detach(), "norm": norm}

        results = []
        for number in range(50):
            rows = 6 if run.rank == run.world - 1 and (number == 12 or 30 <= number < 38) else 4
            results.append(step([[randn(2 * number + i, run.rank, rows, WIDTH).to(device())] for i in range(2)]))
            schedule.step()
            if has_adam():
                run.optimizer.param_groups[1].update(betas=(0.9 - number / 200, 0.99), weight_decay=number / 100)
            if number == 17:
                with torch.no_grad():
                    run.record("evaluation", run.model.eval()(*run.batch(0, run.rank)))
                run.model.train()
            if number == 20:
                deepcompile.save(folder / capture.__name__.strip("<>"), run.model, run.optimizer)
            if number == 24:
                deepcompile.load(folder / capture.__name__.strip("<>"), run.model, run.optimizer)
        for result in results:  # they outlive later calls
            run.record("result", result)
        run.record("weight", run.weights())
        run.record("count", {str(i): each.get("step") for i, each in enumerate(run.optimizer.state.values())})

    run = check_captured(stage, loop, compile_args={"dynamic": False}, **options)
    assert replays(run.model) >= 35, reasons(run.model)


@pytest.mark.parametrize(("stage", "world"), [*((stage, 2) for stage in STAGES), (3, 1)])
def test_fifty_steps_with_all_that_a_job_does(ranks, tmp_path, stage, world):
    ranks.run(long_job, stage, tmp_path, world=world)


@pytest.mark.parametrize(
    ("stage", "options"),
    [(3, {"memory_budget": "1GiB"}), (2, {"param_dtype": torch.bfloat16}), (3, {"shard_size": 1})],
    ids=["resident", "bf16", "replicas"],
)
def test_fifty_steps_with_options(ranks, tmp_path, stage, options):
    ranks.run(long_job, stage, tmp_path, **options)


@on_ranks()
def test_planning_again_costs_no_replay_if_the_plan_stays():
    def count():
        run = check_captured(3, lambda run, capture: calls(run, capture(whole_step(run))), memory_budget="1GiB")
        return replays(run.model)

    usual = count()
    with mock.patch.object(Planner, "wants_meeting", lambda _: not _hooks.is_recording()):  # as on each new peak
        assert count() == usual > 0


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
def test_fifty_steps_with_inductor(ranks, tmp_path, stage):
    ranks.run(long_job, stage, tmp_path, compiler="inductor")


def test_adam_under_the_interpreter():
    """Triton reads the variable when it is imported, so this takes new processes."""
    names = [
        "test_fifty_steps_with_all_that_a_job_does[3-2]",
        "test_heads_that_take_turns",
        "test_a_rate_that_the_function_reads_or_sets",
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *(f"{__file__}::{n}" for n in names)]
    # Once CUDA is in use, capture() takes CPU tensors for numbers that kernels get by value.
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"{len(names)} passed" in result.stdout, result.stdout


@pytest.mark.parametrize("stage", [ALONE, 1, 3])
@on_ranks()
def test_one_forward_and_backward_accumulates_like_any(stage):
    def loop(run, capture):
        @capture
        def backward(*batch):
            (loss := run.forward(*batch)).backward()
            return loss

        for number in range(8):
            with run.no_sync():
                run.record("loss", backward(*run.batch(3 * number, run.rank)))
            backward(*run.batch(3 * number + 1, run.rank))
            grad = run.model.blocks[0].linear.bias.grad
            assert backward(*run.batch(3 * number + 2, run.rank)).requires_grad
            assert run.model.blocks[0].linear.bias.grad is grad or stage == ALONE
            run.record("norm", torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.5))
            run.step()

    assert replays(check_captured(stage, loop).model) >= 15


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks()
def test_gradients_that_a_step_leaves_behind(stage):
    def loop(run, capture):
        @capture
        def step(*batch):
            run.optimizer.zero_grad()
            run.forward(*batch).backward()
            run.clip(0.1)
            run.optimizer.step()

        kept = []
        for number in range(8):
            step(*run.batch(number, run.rank))
            kept.append(run.model.blocks[0].linear.weight.grad)
            run.record("gradient", run.grads())
        if stage == 0:
            run.record("cleared gradients", torch.stack(kept))
        else:
            with pytest.raises(RuntimeError, match="cleared or replaced"):
                kept[-2].clone()

    assert replays(check_captured(stage, loop).model) >= 4


class Scaled(Stack):
    def __init__(self):
        super().__init__()
        self.factor = 1.0
        self.register_buffer("shift", torch.zeros(WIDTH))

    def forward(self, x):
        return super().forward(x + self.shift.to(x.dtype)) * (self.factor if self.training else 3)


def edit_inside_gathered(run):
    with run.gathered(), torch.no_grad():
        run.model.blocks[1].linear.weight.mul_(0.5)


def assign_data(run):
    run.model.blocks[1].linear.bias.data = torch.ones(WIDTH, device=device())


CHANGES = {
    "gathered": edit_inside_gathered,
    "data": assign_data,
    "load": lambda run: run.model.load_state_dict({key: value / 2 for key, value in run.weights().items()}),
    "freeze": lambda run: run.model.blocks[0].requires_grad_(False),
    "mode": lambda run: run.model.eval(),
    "attribute": lambda run: setattr(run.model, "factor", 2.0),
    "buffer": lambda run: setattr(run.model, "shift", torch.ones(WIDTH, device=device())),
    "buffer's data": lambda run: setattr(run.model.shift, "data", torch.ones(WIDTH, device=device())),
    "hook": lambda run: run.model.blocks[0].register_forward_hook(lambda module, args, out: 2 * out),
    "tensor hook": lambda run: run.model.blocks[0].linear.bias.register_hook(lambda grad: 3 * grad),
    "state": lambda run: run.optimizer.state.clear(),
    "gradient": lambda run: setattr(run.model.blocks[0].linear.bias, "grad", torch.ones(WIDTH, device=device())),
}


@pytest.mark.parametrize(
    ("stage", "change"),
    [(3, name) for name in CHANGES] + [(1, name) for name in ("gathered", "data", "load", "freeze", "gradient")],
)
@on_ranks()
def test_changes_between_calls_take_effect(stage, change):
    def loop(run, capture):
        step = capture(whole_step(run))
        calls(run, step, 6)
        CHANGES[change](run)
        calls(run, step, 7, first=6)

    dtype = torch.bfloat16 if change in ("gathered", "load") else None
    assert replays(check_captured(stage, loop, Scaled, compiler=None, param_dtype=dtype).model) >= 4


@on_ranks(world=1)
def test_variables_of_the_function_count_but_its_counters_only_warn():
    def loop(run, capture):
        x, weight, count, log = run.batch(0, 0)[0], 1.0, 0, []

        def loss():
            return run.forward(x) * weight

        @capture
        def step():
            nonlocal count
            count += 1
            log.append("a step")
            loss().backward()
            run.optimizer.step()
            run.optimizer.zero_grad()

        for number in range(18):
            x, weight = run.batch(1, 0)[0] if number == 6 else x, 2.0 if number >= 12 else weight
            step()
            run.record("weight", run.weights())
        assert count == len(log) and (count < 18) == (capture is deepcompile.capture)

    assert replays(check_captured(2, loop, warns=r"won't change count in step\(\), log in step").model) >= 9


@dataclasses.dataclass
class Batch:
    text: UserDict
    scale: float


@on_ranks(world=1)
def test_nested_expanded_and_edited_arguments():
    def loop(run, capture):
        @capture
        def step(batch, *, total, offset):
            loss = run.forward(batch.text["x"] + offset) * batch.scale
            loss.backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
            total += loss.detach()
            return Batch(UserDict(loss=loss.detach()), batch.scale)

        total = torch.zeros((), device=device())
        for number in range(12):
            batch = Batch(UserDict(x=run.batch(number, 0)[0]), 1.0 + number // 6)
            result = step(batch, total=total, offset=randn(number, 1, 1, WIDTH).to(device()).expand(4, -1))
            run.record("result", {"loss": result.text["loss"], "scale": result.scale, "total": total})

    assert replays(check_captured(3, loop).model) >= 6


@on_ranks(world=1)
def test_a_replay_changes_versions_and_its_result_has_no_graph():
    run = start(2, Stack, compiler=None)

    def step(x):
        (loss := run.forward(x)).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
        return loss

    with replaying():
        calls(run, step := deepcompile.capture(step), 5)
        earlier, before = run.loss(0), replays(run.model)
        result = step(*run.batch(0, 0))
    assert replays(run.model) == before + 1
    with pytest.raises(RuntimeError, match="no graph to go back through"):
        result.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


@on_ranks(world=1)
def test_graphs_are_bounded_and_stale_ones_give_way():
    def loop(run, capture):
        step = capture(whole_step(run))
        for rows in [*range(1, MOST_GRAPHS + 3)] * 5 + [MOST_GRAPHS + 3] * 104:
            run.record("loss", step(randn(rows, 0, rows, WIDTH).to(device())))
        if capture is deepcompile.capture:
            assert f"{MOST_GRAPHS} graphs in use" in str(deepcompile.explain(run.model))
            before = replays(run.model)
            step(randn(0, 0, MOST_GRAPHS + 3, WIDTH).to(device()))
            assert replays(run.model) == before + 1

    check_captured(0, loop, compiler=None, warns="graphs in use already")


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_ranks_on_different_paths_run_plainly(stage):
    def loop(run, capture):
        step = capture(whole_step(run))
        for number, head in enumerate("bbaaaaaaa"):
            step(run.batch(number, run.rank)[0], head)
        for number in range(7):
            run.record("loss", step(run.batch(number, run.rank)[0], "ab"[run.rank]))
        if capture is deepcompile.capture:
            before = replays(run.model)
            step(run.batch(0, run.rank)[0], "a")
            assert replays(run.model) == before + 1 > 1, reasons(run.model)
        else:
            step(run.batch(0, run.rank)[0], "a")
        run.record("weight", run.weights())

    check_captured(stage, loop, Heads, warns="another path" if stage == 2 else None)


@on_ranks()
def test_heads_that_take_turns():
    """Each head's first update creates state. Later, Adam's step counts meet and part again in every round."""

    def loop(run, capture):
        step = capture(whole_step(run))
        for number, head in enumerate("abc" * 6):
            run.record("loss", step(run.batch(number, run.rank)[0], head))
        run.record("weight", run.weights())

    run = check_captured(1, loop, Heads, compiler=None)
    assert replays(run.model) >= 6, reasons(run.model)


@on_ranks()
def test_a_rate_that_the_function_reads_or_sets():
    """Adam's kernel follows the rate without a new graph, but the function's own code would not."""

    def reads(group):
        return group["lr"]

    def sets(group):
        group["lr"] = 0.01
        return 1.0

    for use in (reads, sets):

        def loop(run, capture, use=use):
            @capture
            def step(x):
                (run.forward(x) * use(run.optimizer.param_groups[0])).backward()
                run.optimizer.step()
                run.optimizer.zero_grad()

            calls(run, step, 6)
            run.optimizer.param_groups[0]["lr"] = 0.05
            calls(run, step, 4, first=6)

        assert replays(check_captured(0, loop, compiler=None).model) >= 4


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks()
def test_a_rank_that_goes_around_the_captured_function(stage):
    def loop(run, capture):
        plain = whole_step(run)
        step = capture(plain)
        for number in range(14):
            if number == 6 and run.rank == 0:
                with torch.no_grad():
                    run.loss(0)
            (plain if number in (8, 10) and run.rank == number % 4 // 2 else step)(*run.batch(number, run.rank))
        run.record("weight", run.weights())

    assert replays(check_captured(stage, loop).model) >= 5


@on_ranks()
def test_a_replay_takes_one_exchange():
    run = start(3, Stack)
    with replaying():
        calls(run, deepcompile.capture(whole_step(run)))
    assert "exchanges waited for 1 " in " ".join(str(deepcompile.explain(run.model)).split())


@on_ranks(fresh=True)
def test_different_rates_are_still_named():
    run = start(
        2,
        Stack,
        lambda model: torch.optim.AdamW(model.parameters()) if has_adam() else torch.optim.SGD(model.parameters()),
    )
    with replaying():
        calls(run, step := deepcompile.capture(whole_step(run)))
        run.optimizer.param_groups[0]["lr"] = 0.1 + run.rank
        with pytest.raises(RuntimeError, match=r"(?s)different collective calls.*at lr 0\.1.*at lr 1\.1"):
            calls(run, step, 1)


class Dropping(Stack):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        def layer(x, block):
            return block(F.dropout(x, 0.3))

        x = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = layer(x, block) if self.reentrant is None else checkpoint(layer, x, block, use_reentrant=self.reentrant)
        return x.square().mean()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("compiler", "reentrant"), [(None, None), ("inductor", None), (None, False), (None, True), ("inductor", False)]
)
@on_ranks(world=1)
def test_dropout_draws_as_it_would(compiler, reentrant):
    def loop(run, capture):
        calls(run, capture(whole_step(run)), 10)
        run.record("the next number", torch.rand(3, device=device()))

    assert replays(check_captured(3, loop, lambda: Dropping(reentrant), compiler=compiler).model) >= 5


@pytest.mark.gpu
@on_ranks(world=1)
def test_graphs_share_their_memory():
    run = start(2, lambda: Decoder(vocabulary=4096, width=64, length=512), compiler=None)
    step, reserved = deepcompile.capture(whole_step(run)), []
    for rows in (16, 15, 14, 13):
        text = torch.randint(4096, (rows, 512), device=device())
        for _ in range(5):
            step(text, text)
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert replays(run.model) >= 8 and reserved[-1] < 1.25 * reserved[0], reserved


@on_ranks(cpu=True)
def test_on_a_cpu_it_just_calls_the_function():
    run, plain = start(2), start(2)
    calls(run, deepcompile.capture(whole_step(run)))
    calls(plain, whole_step(plain))
    assert_same(run.weights(), plain.weights(), tolerance=0)
    assert replays(run.model) == 0 and "7 because the model is not on a GPU" in str(deepcompile.explain(run.model))
