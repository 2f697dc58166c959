"""The Triton kernels against torch: on the GPU if there is one, and under the interpreter."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import STAGES, assert_same, check, device, on_ranks, start
from support.models import Heads

import deepcompile
from deepcompile._zero import kernels

pytest.importorskip("triton")


@pytest.mark.slow
def test_under_the_interpreter():
    """Triton reads the variable when it is imported, so this takes new processes."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "not interpreter"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout


def use_kernels():
    if not kernels.available(device()):
        pytest.skip("needs --device cuda; test_under_the_interpreter runs it on the CPU")


def adam_of(kind):
    def build(model):
        matrices, rest = ([p for p in model.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
        return kind([{"params": matrices, "weight_decay": 0.1}, {"params": rest, "lr": 0.02}], 0.01, eps=0.01)

    return build


def clipped_steps(run):
    for step in range(4):
        run.loss(step).backward()
        run.record("norm", run.clip(0.05))
        run.optimizer.step()  # with the clip scale still pending
        run.record("gradient", run.grads())
        run.record("weight", run.weights())
        run.optimizer.zero_grad()


@on_ranks()
def test_adam_and_the_norm_match_torch():
    """Without Triton, the same runs of slots go to torch's fused kernel."""
    from deepcompile._zero.kernels import fused

    launches, step = [], fused.adam_step
    fused.adam_step = lambda *args: launches.append(step(*args))
    for stage in STAGES:  # the heads' step counts differ, which splits the launches
        kind = torch.optim.Adam if stage % 2 else torch.optim.AdamW
        check(stage, clipped_steps, Heads, adam_of(kind), compiler=None)
    fused.adam_step = step
    assert bool(launches) == kernels.available(device())


@on_ranks(world=1)
def test_adam_over_masters():
    use_kernels()
    torch.manual_seed(0)
    master = torch.randn(5000, device=device())
    grad, weights = torch.randn_like(master).half(), master.half()
    weights[7] = 3.0  # an edit since the last step
    expected = torch.nn.Parameter(master.clone())
    expected.data[7], expected.grad = 3.0, grad.float() * 0.5
    optimizer = torch.optim.AdamW([expected], 0.1, eps=0.1)
    optimizer.step()
    untouched = master[4800:].clone()

    moments, scale = torch.zeros(2, 5008, device=device()), torch.tensor(0.5, device=device())
    numbers = kernels.adam_numbers(optimizer.param_groups[0], 1)
    kernels.adam_step(weights, master, grad, *moments, scale, 0, 4800, numbers, True)
    torch.testing.assert_close(master[:4800], expected.detach()[:4800], rtol=1e-5, atol=1e-6)
    assert torch.equal(master[4800:], untouched) and torch.equal(weights, master.half())


@on_ranks(world=1)
def test_adam_on_extreme_values():
    use_kernels()
    start_values = torch.tensor([0, 1, 2, -torch.inf, torch.inf, torch.nan, 1e5, 3], device=device())
    grads = torch.tensor([[1e10, 0, -1, 0, 1, 1, 1, torch.inf], [1, 0, -1, 0, 1, 1, 1, 1]], device=device())
    cases = [{}, {"eps": 0}, {"betas": (0.0, 0.0)}, {"weight_decay": 0.1}]
    for kind, settings in [(torch.optim.AdamW, {}), *((torch.optim.Adam, case) for case in cases)]:
        expected = torch.nn.Parameter(start_values.clone())
        optimizer = kind([expected], 0.1, **settings)
        plain, master, rounded = start_values.clone(), start_values.clone(), start_values.half()
        moments = torch.zeros(2, 2, 8, device=device())
        for count, expected.grad in enumerate(grads, 1):
            optimizer.step()
            rest = None, 0, 8, kernels.adam_numbers(optimizer.param_groups[0], count), True
            kernels.adam_step(plain, plain, expected.grad, *moments[0], *rest)
            kernels.adam_step(rounded, master, expected.grad, *moments[1], *rest)
        for actual in (plain, master):
            torch.testing.assert_close(actual, expected.detach(), equal_nan=True)


@on_ranks(world=1)
def test_launches_go_to_the_models_device():
    """With one GPU or none, a mock stands for torch's switch of the current device."""
    use_kernels()
    from deepcompile._zero.kernels import fused

    with mock.patch("torch.cuda.device") as switch:
        kernels.on_device(torch.device("cuda:1"))
    switch.assert_called_once_with(torch.device("cuda:1"))
    current, seen = [None], {}

    @contextlib.contextmanager
    def on_device(chosen):
        current.append(chosen)
        yield
        current.pop()

    def noting(module, name):
        launch = getattr(module, name)
        return mock.patch.object(module, name, lambda *args: (seen.update({name: current[-1]}), launch(*args))[1])

    run = start(0, optimizer=adam_of(torch.optim.Adam), compiler=None)
    with (
        mock.patch.multiple(kernels, on_device=on_device, _WORTH_A_LAUNCH=0),
        noting(fused, "adam_step"),
        noting(fused, "scale"),
        noting(fused, "sum_of_squares"),
    ):
        run.loss(0).backward()
        run.clip(0.05)
        run.optimizer.step()
    calls = ["sum_of_squares", "scale", "adam_step"]
    assert seen == dict.fromkeys(calls, next(run.model.parameters()).device)


@on_ranks(world=1)
def test_adam_keeps_edits_at_stage_3():
    """There the kernel compares a weight with its master only where an edit could have gone unseen."""
    use_kernels()

    def edit_directly(model, param):
        param.fill_(0.5)

    def edit_gathered(model, param):
        with deepcompile.gathered(model):
            param.fill_(0.5)

    def load(model, param):
        model.load_state_dict({name: torch.full(each.shape, 0.5) for name, each in model.named_parameters()})

    for edit in (edit_directly, edit_gathered, load):
        run = start(
            3, optimizer=lambda m: torch.optim.Adam(m.parameters(), 1e-4), compiler=None, param_dtype=torch.half
        )
        name, param = next(run.model.named_parameters())
        with torch.no_grad():
            edit(run.model, param)
        run.loss(0).backward()
        signs = run.grads()[name].sign()
        run.optimizer.step()
        assert_same(run.weights()[name], 0.5 - 1e-4 * signs, edit.__name__)


@on_ranks(world=1)
def test_the_passes_of_clipping():
    use_kernels()
    for size in [20000, 2**26 + 2**25 + 48] if device().type == "cuda" else [20000]:  # a GPU has a way for each
        flats = [torch.randn(length, device=device()).half() for length in (0, 16, size)]
        for some in (flats, flats[2:]):
            exact = sum(flat.double().square().sum() for flat in some)
            torch.testing.assert_close(kernels.sum_of_squares(some, device()).double(), exact, rtol=1e-5, atol=0)
        for factor in (1.0, 0.3):
            scaled = [flat.clone() for flat in flats]
            kernels.scale(scaled, torch.tensor(factor, device=device()))
            assert all(torch.equal(new, (old.float() * factor).half()) for new, old in zip(scaled, flats, strict=True))
