"""Mixed precision: 16-bit compute over fp32 master weights, and gradients of other dtypes."""

import copy
import pickle
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import (
    ALONE,
    STAGES,
    TINY_BUCKET_MB,
    Oracle,
    against_eager,
    assert_same,
    assert_same_records,
    build,
    device,
    on_ranks,
    sgd,
    start,
    train,
)
from support.models import WIDTH, Decoder, Mlp, Model, Stack, randn
from torch import nn
from torch.optim.swa_utils import AveragedModel

import deepcompile

BF16 = torch.bfloat16
BF16_TOLERANCE = 4 * torch.finfo(BF16).eps  # kernels that fuse differently round differently


class Dot(nn.Module):
    """Its gradient is its input, so that tests can state exact results."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(5))

    def forward(self, x):
        return (self.weight * x).sum()


def full(value):
    return torch.full((5,), float(value), device=device())


def compare_updates_in_bf16(stage, compiler, optimizer):
    def loop(run):
        initial = {name: value.clone() for name, value in run.weights().items()}
        for step in range(3):
            run.loss(step).backward()
            run.record("gradient", {name: grad.float() for name, grad in run.grads().items()})
            run.record("norm", run.clip(0.5))
            run.optimizer.step()
            run.optimizer.zero_grad()
            run.record("update", {name: value - initial[name] for name, value in run.weights().items()})

    def forward_in_bf16(*batch):
        weights = {name: p.to(BF16) for name, p in masters.named_parameters()}
        return torch.func.functional_call(masters, weights, batch)

    masters = build(Decoder)
    oracle = Oracle(masters, optimizer(masters))
    oracle.forward = forward_in_bf16
    subject = start(stage, Decoder, optimizer, compiler, param_dtype=BF16, bucket_mb=8 * TINY_BUCKET_MB)
    assert {p.dtype for p in subject.model.parameters()} == {BF16}
    loop(oracle)
    loop(subject)
    assert_same_records(subject, oracle, BF16_TOLERANCE)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=0.1)


@pytest.mark.parametrize(("stage", "world"), [(0, 2), (1, 1), (2, 3), (3, 2)])
def test_bf16_over_master_weights(ranks, stage, world):
    ranks.run(compare_updates_in_bf16, stage, "eager", adamw if stage % 2 else sgd, world=world)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_bf16_under_inductor(ranks, stage):
    ranks.run(compare_updates_in_bf16, stage, "inductor", adamw)


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("cast_by", ["prepare", "user"])
@on_ranks()
def test_updates_too_small_for_bf16_add_up_in_the_masters(stage, cast_by):
    model, dtype = (Dot, BF16) if cast_by == "prepare" else (lambda: Dot().to(BF16), None)
    run = start(stage, model, lambda m: torch.optim.SGD(m.parameters(), 2**-12), param_dtype=dtype, compiler=None)
    for step in range(1, 17):
        run.forward(full(1).to(BF16)).backward()
        run.step()
        with run.gathered():  # reading must not round the masters
            assert_same(run.model.weight.detach(), full(1 - step * 2**-12).to(BF16), tolerance=0)
    assert_same(run.weights()["weight"], full(1 - 2**-8), tolerance=0)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks()
def test_edits_reach_the_masters_and_spare_the_other_elements(stage):
    def model():
        dot = Dot()
        dot.weight.data.fill_(1 + 2**-12)
        return dot

    run = start(stage, model, lambda m: torch.optim.SGD(m.parameters(), 1), param_dtype=BF16, compiler=None)
    expected = full(1 + 2**-12)
    with run.gathered(), torch.no_grad():
        run.model.weight[0] = expected[0] = 3
    with torch.no_grad():
        run.model.weight[4] = expected[4] = 5
    run.model.weight.data[2] = expected[2] = 7
    run.forward(full(0.5)).backward()
    run.step()
    assert_same(run.weights()["weight"], expected - 0.5, tolerance=0)


@pytest.mark.parametrize("stage", [0, 2, 3])
@on_ranks()
def test_load_state_dict_keeps_the_precision_of_the_masters(stage):
    run = start(stage, Dot, param_dtype=BF16, compiler=None)
    run.model.load_state_dict({"weight": full(2 + 2**-12)})
    assert_same(run.weights()["weight"], full(2 + 2**-12), tolerance=0)
    assert run.forward(full(1)).item() == 10
    with run.gathered():
        run.model.load_state_dict({"weight": full(3 + 2**-12)})
    assert_same(run.weights()["weight"], full(3 + 2**-12), tolerance=0)
    run.model.load_state_dict({"weight": full(3).to(BF16)})
    assert_same(run.weights()["weight"], full(3), tolerance=0)


def write_back_what_was_read(stage, **options):
    run = start(stage, Dot, param_dtype=BF16, compiler=None, **options)
    run.model.load_state_dict({"weight": full(1 + 2**-12)})
    weight = run.model.weight
    with torch.no_grad():
        weight.data *= 1
        weight[:2] += 0
        weight.copy_(weight.clamp(-5, 5))
        torch.clamp(weight.data, -5, 5, out=weight.data)
        weight.data = weight.data.clone()
    assert_same(run.weights()["weight"], full(1 + 2**-12), tolerance=0)
    if stage == 3:  # where an edit runs on the master
        weight.data *= 1 + 2**-10
        assert_same(run.weights()["weight"], full(1 + 2**-12) * (1 + 2**-10), tolerance=0)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_writing_back_what_was_read_spares_the_masters(stage):
    write_back_what_was_read(stage)


@pytest.mark.parametrize("dtype", [None, BF16])
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_a_state_dict_taken_inside_gathered_has_its_edits(stage, dtype):
    run = start(stage, Dot, param_dtype=dtype, compiler=None)
    with run.gathered():
        run.model.weight.data.fill_(7)
        assert_same(run.weights()["weight"], full(7), tolerance=0)


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize(
    ("param_dtype", "reduce_dtype", "mean"),
    [(BF16, None, 128), (BF16, torch.float32, 128.5), (None, BF16, 128)],
    ids=["bf16", "bf16-sent-as-fp32", "fp32-sent-as-bf16"],
)
@on_ranks()
def test_reduce_dtype(stage, param_dtype, reduce_dtype, mean):
    run = start(stage, Dot, param_dtype=param_dtype, reduce_dtype=reduce_dtype)
    run.forward(full(256 if run.rank else 1)).backward()  # bf16 has no 257
    assert_same(run.grads()["weight"].float(), full(mean), tolerance=0)


@pytest.mark.parametrize("stage", [1, 2])
@on_ranks()
def test_shards_accumulate_in_fp32(stage):
    run = start(stage, Dot, param_dtype=BF16)
    for value in (256, 1, 1, 1):
        run.forward(full(value)).backward()
    assert_same(run.grads()["weight"], full(259), tolerance=0)


@pytest.mark.parametrize("stage", [0, 2])
@on_ranks()
def test_the_mean_of_large_fp16_gradients_does_not_overflow(stage):
    run = start(stage, Dot, param_dtype=torch.float16)
    run.forward(full(40960)).backward()
    assert_same(run.grads()["weight"].float(), full(40960), tolerance=0)


class ScaleWithFp32Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return None, grad.float() * ctx.saved_tensors[0].float()


@pytest.mark.parametrize(
    ("stage", "compiler"),
    [(ALONE, "eager"), (0, "eager"), (3, "eager"), pytest.param(2, "inductor", marks=pytest.mark.slow)],
)
@on_ranks()
def test_an_fp32_gradient_for_a_bf16_weight(stage, compiler):
    class Custom(Dot):
        def forward(self, x):
            return ScaleWithFp32Gradient.apply(x, self.weight).sum()

    run = start(stage, lambda: Custom().to(BF16), compiler=compiler)
    for step in range(3):
        run.forward(full(step + 2 * run.rank).to(BF16)).backward()
        assert_same(run.grads()["weight"].float(), full(step + 1), tolerance=0)
        run.step()


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_buffers_keep_their_dtype_and_floating_inputs_are_cast(stage):
    class Rotary(Dot):
        def __init__(self):
            super().__init__()
            self.frozen = nn.Parameter(torch.ones(5), requires_grad=False)
            self.register_buffer("frequency", torch.full((5,), 1 + 2**-20))

        def forward(self, x, positions, *, nested):
            return x * self.weight * self.frozen, positions * self.frequency, nested["y"][0]

    run = start(stage, Rotary, param_dtype=BF16)
    positions = torch.arange(1000, 1005, device=device())
    for forward in (run.model, run.forward):
        scaled, angles, y = forward(full(1), positions, nested={"y": [full(1)]})
        assert scaled.dtype == y.dtype == BF16
        assert_same(angles, positions * full(1 + 2**-20), tolerance=0)
    dtypes = {name: value.dtype for name, value in run.weights().items()}
    assert dtypes == {"weight": torch.float32, "frozen": torch.float32, "frequency": torch.float32}


@on_ranks()
def test_cast_inputs_false_keeps_timesteps_apart():
    class Timed(Dot):
        def forward(self, timesteps):
            return self.weight * (timesteps - 990).to(self.weight.dtype)

    run = start(2, Timed, param_dtype=BF16, cast_inputs=False)
    for forward in (run.model, run.forward):
        assert [forward(full(timestep))[0].item() for timestep in (997, 999)] == [7, 9]


class ScaleNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return self.weight * x


class Routed(Model):
    def __init__(self):
        super().__init__()
        self.gate, self.gate_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.block = nn.ModuleDict({"norm": ScaleNorm(), "router": nn.Linear(WIDTH, WIDTH)})

    def forward(self, x):
        hidden = self.gate_proj(self.block.norm(self.gate(x)))
        return self.block.router(hidden.float()).square().mean()


@pytest.mark.parametrize(("stage", "compiler"), [(0, None), (2, "eager"), (3, None), (3, "eager")])
@on_ranks()
def test_kept_layers_compute_in_fp32_and_answer_in_the_dtype_of_their_input(stage, compiler):
    def by_hand(x):
        hidden = plain.block.norm(plain.gate(x.to(BF16).float()).to(BF16).float()).to(BF16)
        hidden = nn.functional.linear(hidden, plain.gate_proj.weight.to(BF16), plain.gate_proj.bias.to(BF16))
        return plain.block.router(hidden.float()).square().mean()

    plain = build(Routed)
    oracle = Oracle(plain, sgd(plain))
    options = {"param_dtype": BF16, "reduce_dtype": torch.float32, "keep_fp32": ["gate", "*.norm.*", "block.router"]}
    run = start(stage, Routed, compiler=compiler, compile_args={"fullgraph": True}, **options)
    assert {name for name, p in run.model.named_parameters() if p.dtype == BF16} == {
        "gate_proj.weight",
        "gate_proj.bias",
    }
    (x,) = run.batch(0, run.rank)
    assert_same(run.forward(x), by_hand(x))
    oracle.loss(0, by_hand).backward()
    run.loss(0).backward()
    kept = [name for name in oracle.grads() if "gate_proj" not in name]
    assert_same(*({name: grads[name] for name in kept} for grads in (run.grads(), oracle.grads())))


class Clashing(Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.register_buffer("table", torch.ones(WIDTH))

    def forward(self, x):
        return self.layer(x + self.table).sum()


@pytest.mark.parametrize(("layer", "compiler"), [("linear", None), ("linear", "eager"), ("convolution", "eager")])
@on_ranks(world=1)
def test_a_clash_that_param_dtype_caused_says_so(layer, compiler):
    def model():
        return Clashing(nn.Linear(WIDTH, 2) if layer == "linear" else nn.Conv1d(4, 2, 1))

    run = start(2, model, compiler=compiler, param_dtype=BF16)
    with pytest.raises(RuntimeError, match=r"param_dtype=torch.bfloat16.*keep_fp32"):
        run.loss(0)
    with pytest.raises(RuntimeError) as other:
        run.forward(torch.ones(4, WIDTH + 1, device=device()))
    assert "param_dtype" not in str(other.value)
    train(start(2, model, compiler=compiler, param_dtype=BF16, keep_fp32=["layer"]), 1)


def distilling():
    student = Mlp()
    return nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student).requires_grad_(False)})


@on_ranks()
def test_averages_in_param_dtype_get_a_warning():
    run = start(3, param_dtype=BF16)
    for part in (run.model, run.model.first):
        with pytest.warns(UserWarning, match="moving average.*fp32"):
            AveragedModel(part)
    with pytest.warns(UserWarning, match="rounds teacher.*moving average"):
        start(2, distilling, param_dtype=BF16)
    with pytest.warns(UserWarning, match="rounds this model.*moving average"):
        deepcompile.prepare(build(Mlp), None, param_dtype=BF16)
    with warnings.catch_warnings(action="error", category=UserWarning):
        copy.deepcopy(start(2).model)
        start(2, distilling, param_dtype=BF16, keep_fp32=["teacher"])
        deepcompile.prepare(build(Mlp).to(BF16), None, param_dtype=BF16)
        half_frozen = build(Stack)
        half_frozen.blocks[0].requires_grad_(False)
        deepcompile.prepare(half_frozen, sgd(half_frozen), param_dtype=BF16)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_averages_kept_in_fp32_move(stage):
    model = nn.ModuleDict({"student": Dot(), "teacher": Dot().requires_grad_(False)}).to(device())
    average = AveragedModel(model.student, avg_fn=lambda mean, param, _: mean.lerp(param.float(), 0.001))
    optimizer = torch.optim.SGD(model.student.parameters(), 2**-4)
    deepcompile.prepare(model, optimizer, zero_stage=stage, param_dtype=BF16, keep_fp32=["teacher"])
    average.update_parameters(model.student)
    expected = full(1)
    for step in range(1, 5):
        model.student(full(1).to(BF16)).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model.student)
        with torch.no_grad():
            model.teacher.weight.lerp_(model.student.weight.float(), 0.001)
        expected.lerp_(full(1 - step * 2**-4), 0.001)
    assert_same(average.module.weight.detach(), expected, tolerance=1e-7)
    assert_same(deepcompile.full_state_dict(model)["teacher.weight"], expected, tolerance=1e-7)


@on_ranks(cpu=True)
def test_a_pickled_model_keeps_its_casts():
    model = start(2, Routed, compiler=None, param_dtype=BF16, keep_fp32=["gate", "norm", "router"]).model
    (x,) = model.batch(0, 0)
    assert_same(pickle.loads(pickle.dumps(model))(x), model(x), tolerance=0)


def test_a_model_pickled_by_the_first_release_opens():
    """The file holds a deepcopy of an nn.Linear(2, 1) of ones, prepared at stage 3 in bf16."""
    model = torch.load(Path(__file__).with_name("pickled_v1.pt"), weights_only=False)
    assert model(torch.ones(2)).item() == 3
    model.load_state_dict({"weight": torch.zeros(1, 2), "bias": torch.ones(1)})
    assert model.cpu()(torch.ones(2)).item() == 1


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@on_ranks(world=3)
def test_one_bad_element_on_one_rank_shows_in_the_norm_of_every_rank(stage, bad):
    run = start(stage, Dot, compiler=None)
    x = full(1)
    x[0] = bad if run.rank == dist.get_world_size() - 1 else 1
    for set_to_none in (True, False):
        run.forward(x).backward()
        assert not run.clip(1.0).isfinite()
        run.optimizer.zero_grad(set_to_none)  # the step is skipped, and nothing of it stays
        run.forward(full(1)).backward()
        assert_same(run.grads()["weight"], full(1))
        assert_same(run.clip(100.0), full(1).norm())


@against_eager([ALONE, 0, 2, 3], bucket_mb=TINY_BUCKET_MB)
def test_grad_scaler_skips_the_same_step_on_every_rank(run):
    scaler = torch.amp.GradScaler(device().type, init_scale=1024.0, growth_interval=2)
    for step in range(4):
        loss = run.loss(step)
        if step == 1:
            loss = loss + run.mean(lambda rank: run.model.last.bias[0] * (float("inf") if rank else 0))
        scaler.scale(loss).backward()
        if step >= 2:
            scaler.unscale_(run.optimizer)
            run.record("norm", torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.1))
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.zero_grad()
        run.record("scale", scaler.get_scale())
        run.record("weight", run.weights())


@against_eager(
    [0, 2], optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.05, eps=0.1, fused=True), compiler=None
)
def test_grad_scaler_with_a_fused_optimizer(run):
    scaler = torch.amp.GradScaler(device().type, init_scale=1024.0)
    for step in range(3):
        scaler.scale(run.loss(step) * (float("inf") if step == 1 else 1)).backward()
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.zero_grad()
        run.record("weight", run.weights())


class Mixed(Model):
    def __init__(self):
        super().__init__()
        self.single = nn.Linear(WIDTH, 3)
        self.wide = nn.Linear(3, 2, dtype=torch.float64)
        self.scalar = nn.Parameter(torch.tensor(1.5))
        self.integer = nn.Parameter(torch.tensor([2, 3]), requires_grad=False)

    def forward(self, x):
        return (self.wide(self.single(x).double()) * self.scalar * self.integer).tanh().square().mean()


@against_eager([ALONE, 3], model=Mixed)
def test_parameters_of_several_dtypes(run):
    train(run)


class Doubles(Mlp):
    def batch(self, step, rank):
        return (randn(step, rank, 4, WIDTH).double(),)


@against_eager([ALONE, 2, 3], model=lambda: Doubles().double(), optimizer=adamw, tolerance=1e-12)
def test_fp64_keeps_its_precision(run):
    for step in range(3):
        run.loss(step).backward()
        if run.stage in STAGES:
            run.record("norm", run.clip(0.1))
        run.step()
