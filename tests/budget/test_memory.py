"""What a rank really holds, and how a budget is spent."""

import re

import pytest
import torch
from support import STAGES, check, device, on_ranks, start, train
from support.models import Model, randn
from torch import nn

import deepcompile
from deepcompile._features.budget.planner import planners
from deepcompile._zero.registry import prepared_state

WIDTH = 128
LAYER = WIDTH * WIDTH  # elements
LAYER_MB = 4 * LAYER / 2**20


class Deep(Model):
    def __init__(self, depth=8):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth))

    def batch(self, step, rank):
        return (randn(step, rank, 2, WIDTH),)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.float().square().mean()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)


def held_bytes(run):
    """Distinct storages behind weights, gradients and optimizer state."""
    state = prepared_state(run.model, "the test")
    buckets = [state.runtime.bucket(index) for index in range(len(state.layout.buckets))]
    kinds = {
        "weights": [
            *state.weights.flats,
            *(p for p in state.params if type(p) is nn.Parameter),
            *(b.whole for b in buckets),
        ],
        "gradients": [tensor for bucket in buckets for tensor in (bucket.local, bucket.reduced)],
        "state": [
            *state.weights.masters.values(),
            *(t for entry in run.optimizer.state.values() for t in entry.values()),
        ],
    }
    storages = {kind: [t.untyped_storage() for t in tensors if t is not None] for kind, tensors in kinds.items()}
    return {kind: sum({each.data_ptr(): each.nbytes() for each in found}.values()) for kind, found in storages.items()}


@pytest.mark.parametrize("stage", STAGES)
@on_ranks()
def test_memory_follows_the_zero_arithmetic(stage):
    run = start(stage, Deep, adamw, param_dtype=torch.bfloat16, bucket_mb=LAYER_MB)
    train(run, 1)
    run.loss(1).backward()
    count = 8 * LAYER
    expected = {"weights": 2 * count / (1 + (stage >= 3)), "gradients": 2 * count / (1 + (stage >= 2))}
    expected["state"] = 12 * count / (1 + (stage >= 1))
    if stage == 3:  # the master is the only copy of a shard
        expected |= {"weights": 4 * count / 2, "state": 8 * count / 2}
    assert held_bytes(run) == pytest.approx(expected, rel=0.01)


@on_ranks()
def test_a_models_zero_grad_frees_the_gradients_at_once():
    run = start(2)
    run.loss(0).backward()
    assert held_bytes(run)["gradients"] > 0
    run.model.zero_grad()
    assert held_bytes(run)["gradients"] == 0


def most_alive(run, pick):
    """The most storages that `pick(bucket)` has named and that are alive together, during a step."""
    state = prepared_state(run.model, "the test")
    seen, most = {}, 0

    def look(*_):
        nonlocal most
        buckets = map(state.runtime.bucket, range(len(state.layout.buckets)))
        for tensor in filter(lambda tensor: tensor is not None, map(pick, buckets)):
            reference = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
            seen[reference.cdata] = reference
        most = max(most, sum(not reference.expired() for reference in seen.values()))

    WATCHERS.append(look)
    try:
        run.loss(0).backward()
    finally:
        WATCHERS.clear()
    run.optimizer.step()
    run.optimizer.zero_grad()
    return most


WATCHERS = []


@torch.library.custom_op("deepcompile_tests::watch", mutates_args=())
def watch(x: torch.Tensor) -> torch.Tensor:
    for look in WATCHERS:
        look()
    return x.clone()


watch.register_fake(torch.empty_like)
watch.register_autograd(lambda ctx, grad: watch(grad))


class Watched(Deep):
    """Looks at the runtime from inside the compiled forward and backward, twice a layer."""

    def forward(self, x):
        for layer in self.layers:
            x = watch(layer(watch(x))).tanh()
        return x.float().square().mean()


@pytest.mark.parametrize(("compiler", "depths"), [("eager", (4, 8, 16)), (None, (4, 16)), ("inductor", (4, 8))])
@on_ranks()
def test_live_gathered_weights_do_not_grow_with_depth(compiler, depths):
    for depth in depths:
        torch.compiler.reset()
        run = start(3, lambda depth=depth: Watched(depth), compiler=compiler)
        alive = [most_alive(run, lambda bucket: bucket.whole) for _ in range(3)]  # the first one compiles
        assert 0 < max(alive) <= 3, (depth, alive)


@on_ranks()
def test_autocast_saves_no_whole_weight():
    for compiler in ("eager", None):
        run = start(3, Deep, compiler=compiler)
        saved = []
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t),
            torch.autocast(device().type, torch.bfloat16),
        ):
            loss = run.loss(0)
        loss.backward()
        assert saved and all(tensor.numel() < LAYER for tensor in saved if type(tensor) is torch.Tensor)


@on_ranks()
def test_stage_2_frees_whole_gradients_as_backward_goes():
    run = start(2, lambda: Watched(32), bucket_mb=2 * LAYER_MB)  # a bucket is seen while half full
    assert 0 < most_alive(run, lambda bucket: bucket.local) <= 4
    run = start(1, lambda: Watched(32), bucket_mb=2 * LAYER_MB)
    assert most_alive(run, lambda bucket: bucket.local) >= 15


def gathers_per_step(run, micro_batches):
    state = prepared_state(run.model, "the test")

    def counts():
        return [state.runtime.bucket(index).gathers for index in range(len(state.layout.buckets))]

    before = counts()
    for batch in range(micro_batches):
        run.loss(batch).backward()
    run.optimizer.step()
    run.optimizer.zero_grad()
    return [after - earlier for after, earlier in zip(counts(), before, strict=True)]


@on_ranks()
def test_with_room_each_parameter_is_gathered_once_a_step_and_nothing_recompiles():
    run = start(3, Deep, adamw, memory_budget="1GiB")
    assert min(gathers_per_step(run, 4)) >= 4
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [gathers_per_step(run, 4) for _ in range(2)] == [[1] * 8] * 2


@on_ranks()
def test_a_tensor_kept_from_gathered_is_not_the_resident_weight():
    run = start(3, Deep, adamw, compiler=None, memory_budget=1e30)
    train(run, 2)
    with run.gathered():
        kept = run.model.layers[0].weight.data
    before = run.model.layers[0].weight.clone()
    kept.zero_()
    assert before.any() and torch.equal(run.model.layers[0].weight, before)


def least_budget(**options):
    """From the errors: the first knows no activations yet."""
    budget = 1
    for _ in range(4):
        try:
            gathers_per_step(start(3, Deep, adamw, memory_budget=budget, **options), 2)
            return budget
        except RuntimeError as error:
            assert re.search(r"least that can work.*weights.*gradients", str(error)), error
            budget = int(re.search(r"\((\d+) bytes\)", str(error))[1])
    raise AssertionError("the least figure never worked")


@on_ranks(cpu=True)
def test_a_budget_refuses_its_own_model_only():
    tight = start(3, Deep, adamw, memory_budget=least_budget())
    roomy = start(3, Deep, adamw, memory_budget="1GiB")
    large = torch.ones(4096, WIDTH)
    with pytest.raises(RuntimeError, match="least that can work"):
        tight.forward(large)
    train(tight, 1)
    roomy.forward(large).backward()
    roomy.step()
    with pytest.raises(RuntimeError, match="least that can work"):  # the budget is the rank's peak
        train(tight, 1)


@on_ranks(cpu=True)
def test_more_budget_means_fewer_gathers_and_the_same_weights():
    least, totals = least_budget(), []
    assert least > 8 * LAYER * 16 / 2

    def loop(run):
        for step in range(4):
            run.loss(step).backward()
            run.loss(step + 9).backward()
            run.step()
        if not run.is_oracle:
            totals.append(sum(gathers_per_step(run, 2)))

    for layers in (0, 4, 7, 20):
        check(3, loop, Deep, adamw, memory_budget=least + layers * 4 * LAYER)
    assert totals == sorted(totals, reverse=True) and len(set(totals)) >= 3 and totals[-1] == 8, totals


def sgd_with_momentum(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


@pytest.mark.parametrize("optimizer", [adamw, sgd_with_momentum])
@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks()
def test_offloading_changes_no_weight(stage, optimizer):
    check(stage, train, Deep, optimizer, offload_optimizer=True, bucket_mb=LAYER_MB)
    runs = [
        start(stage, Deep, optimizer, param_dtype=torch.bfloat16, offload_optimizer=offload, bucket_mb=LAYER_MB)
        for offload in (False, True)
    ]
    for run in runs:
        train(run, 4)
    torch.testing.assert_close(runs[1].weights(), runs[0].weights(), rtol=0, atol=0)
    state = [tensor for entry in runs[1].optimizer.state.values() for tensor in entry.values() if tensor.dim()]
    assert state and all(tensor.is_cpu and tensor.is_pinned() == (device().type == "cuda") for tensor in state)


@on_ranks(cpu=True)
def test_auto_offloads_only_what_exceeds_the_budget():
    least, offloaded = least_budget(offload_optimizer="auto"), []

    def loop(run):
        train(run, 4)
        if not run.is_oracle:
            offloaded.append(len(planners[prepared_state(run.model, "the test")].plan.offloaded))

    for extra in (0, 32 * LAYER, 2**30):
        check(3, loop, Deep, adamw, offload_optimizer="auto", memory_budget=least + extra)
    assert offloaded[0] > offloaded[1] > offloaded[2] == 0, offloaded


class Wide(Deep):
    """Large enough that the allocator's rounding doesn't count."""

    def __init__(self):
        Model.__init__(self)
        self.layers = nn.ModuleList(nn.Linear(2048, 2048, bias=False) for _ in range(16))

    def batch(self, step, rank):
        return (randn(step, rank, 512, 2048),)


@pytest.mark.gpu
@pytest.mark.parametrize(("budget_mib", "offload"), [(750, False), (900, False), (560, "auto")])
@on_ranks(fresh=True)
def test_the_measured_peak_stays_under_the_budget(budget_mib, offload):
    torch.zeros(8, 8, device=device()).requires_grad_().mm(torch.zeros(8, 8, device=device())).sum().backward()
    budget = budget_mib * 2**20 + torch.cuda.memory_allocated()  # cuBLAS's workspaces, and earlier tests
    run = start(
        3,
        Wide,
        adamw,
        "inductor",
        param_dtype=torch.bfloat16,
        memory_budget=budget,
        offload_optimizer=offload,
    )
    for _ in range(5):
        gathers_per_step(run, 2)
    plan, peak = planners[prepared_state(run.model, "the test")].plan, torch.cuda.max_memory_allocated()
    facts = f"a peak of {peak} for {budget}\n{dict(deepcompile.explain(run.model).sections)['Memory plan']}"
    assert peak <= budget, facts
    assert 0 < len(plan.offloaded) < 16 if offload else plan.resident, facts


@pytest.mark.parametrize("budget", ["60 apples", 0.9])
def test_a_malformed_budget_names_the_forms(budget):
    with pytest.raises(ValueError, match="60GiB"):
        deepcompile.prepare(nn.Linear(1, 1), None, memory_budget=budget)
