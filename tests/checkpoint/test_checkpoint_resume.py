"""A checkpoint continues the run: exactly at the same settings, and to rounding at any other."""

import random
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoint_models import Mixed, adam, make, train
from safetensors.torch import load_file
from support import assert_same, compiled
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import deepcompile
from deepcompile._features.checkpoint.api import export
from deepcompile._features.checkpoint.dcp.ranges import FlatRange

SAMPLE = Path(__file__).parent / "sample_v1"


def resumes_exactly(path, stage, optimizer=adam, compile=False, **options):
    def start(seed):
        model, built = make(stage, seed, partial(Mixed, noisy=True), optimizer, **options)
        if compile:
            model.compile(backend="deepcompile", options={"compiler": "eager"})
        torch.manual_seed(10 * seed + dist.get_rank())
        return model, built

    def carry_on(model, built):
        return train(model, built, range(2, 5)), random.random(), numpy.random.rand()

    first = start(0)
    train(*first, range(2))
    deepcompile.save(path, *first, extra={"rank": dist.get_rank()})
    expected = carry_on(*first)
    second = start(1)
    for _ in range(2):  # into a fresh run, then into one that has moved on
        assert deepcompile.load(path, *second) == {"rank": dist.get_rank()}
        assert carry_on(*second) == expected
        assert_same(dict(second[0].named_buffers()), dict(first[0].named_buffers()), tolerance=0)
        assert_same(deepcompile.full_state_dict(second[0]), deepcompile.full_state_dict(first[0]), tolerance=0)


@pytest.mark.parametrize(("stage", "dtype"), [(0, torch.bfloat16), (1, None), (2, torch.bfloat16), (3, torch.bfloat16)])
def test_resume_is_bit_for_bit(cpu_ranks, tmp_path, stage, dtype):
    cpu_ranks.run(resumes_exactly, tmp_path, stage, param_dtype=dtype)


def two_optimizers(model):
    trainable = [p for p in model.parameters() if p.requires_grad]
    return [torch.optim.SGD(trainable[:4], lr=0.1, momentum=0.9), torch.optim.Adagrad(trainable[4:])]


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": two_optimizers},
        {"optimizer": partial(adam, fused=True)},
        {"compile": True, "memory_budget": "1GiB"},  # gathered parameters stay resident, and go stale
    ],
)
def test_resume_with_other_options(cpu_ranks, tmp_path, options):
    cpu_ranks.run(resumes_exactly, tmp_path, 3, **options)


def trains_and_saves(path, stage, optimizer=adam):
    model, built = make(stage, optimizer=optimizer)
    train(model, built, range(2), same_data=True)
    built.param_groups[1]["lr"] = 0.05
    deepcompile.save(path, compiled(model), built, extra={"step": 2, "rank": dist.get_rank()})


def loads_and_matches_eager(path, stage, optimizer=adam):
    plain, plain_optimizer = make(None, optimizer=optimizer)
    train(plain, plain_optimizer, range(2), same_data=True)
    plain_optimizer.param_groups[1]["lr"] = 0.05
    train(plain, plain_optimizer, range(2, 5), same_data=True)

    def contiguous():
        return Mixed().to(memory_format=torch.contiguous_format)

    model, built = make(stage, 1, contiguous, optimizer, bucket_mb=1)
    same_world = dist.is_initialized() and dist.get_world_size() == 2
    assert deepcompile.load(path, model, built) == {"step": 2, "rank": dist.get_rank() if same_world else 0}
    train(model, built, range(2, 5), same_data=True)
    assert_same(model.state_dict() if stage is None else deepcompile.full_state_dict(model), plain.state_dict())


def test_save_on_two_ranks_and_resume_on_three_or_one(ranks, tmp_path):
    optimizers = {
        0: partial(adam, cls=torch.optim.NAdam),
        1: adam,
        2: partial(adam, cls=torch.optim.ASGD),
        3: adam,
    }
    for saved, optimizer in optimizers.items():
        ranks.run(trains_and_saves, tmp_path / str(saved), saved, optimizer)
    for world, stages in ((3, [3, 0, 1, 2]), (1, [None, 3, 0, None])):
        for (saved, optimizer), stage in zip(optimizers.items(), stages, strict=True):
            ranks.run(loads_and_matches_eager, tmp_path / str(saved), stage, optimizer, world=world)


def test_the_committed_sample_loads(ranks):
    """Never write the sample again: a new version of the format gets a sample beside it."""
    ranks.run(loads_and_matches_eager, SAMPLE, 2, world=1)


def test_a_plain_model_loads_in_a_process_without_a_group():
    loads_and_matches_eager(SAMPLE, None)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_index_pickled_by_early_python_3_11_loads(tmp_path, monkeypatch):
    def by_name(member, _):
        return getattr, (type(member), member.name)

    monkeypatch.setattr(dcp.metadata._MEM_FORMAT_ENCODING, "__reduce_ex__", by_name)
    saved, loaded = Mixed(), Mixed()
    deepcompile.save(tmp_path, saved, None)
    assert b"getattr" in next(tmp_path.rglob(".metadata")).read_bytes()
    deepcompile.load(tmp_path, loaded, None)
    assert_same(loaded.state_dict(), saved.state_dict(), tolerance=0)


def follows_assigned_data(path):
    model, other = make(2)[0], make(2)[0]
    model.unused.data, other.unused.data = torch.ones_like(model.unused), torch.zeros_like(other.unused)
    deepcompile.save(path, model, None)
    deepcompile.load(path, other, None)
    assert other.unused.tolist() == [1, 1, 1]


def test_weights_assigned_through_data_are_saved_and_loaded(ranks, tmp_path):
    ranks.run(follows_assigned_data, tmp_path)


def resumes_after_unfreezing(path, frozen_at_load):
    def start(seed):
        model, optimizer = make(2, seed, param_dtype=torch.bfloat16)
        optimizer.add_param_group({"params": list(model.frozen.requires_grad_().parameters())})
        return model, optimizer

    first, second = start(0), start(1)
    train(*first, range(2))
    deepcompile.save(path, *first)
    second[0].frozen.requires_grad_(not frozen_at_load)
    deepcompile.load(path, *second)
    second[0].frozen.requires_grad_()
    assert train(*first, range(2)) == train(*second, range(2))
    assert_same(*(deepcompile.full_state_dict(model) for model, _ in (first, second)), tolerance=0)


@pytest.mark.parametrize("frozen_at_load", [False, True])
def test_parameters_unfrozen_after_prepare_keep_their_masters(cpu_ranks, tmp_path, frozen_at_load):
    cpu_ranks.run(resumes_after_unfreezing, tmp_path, frozen_at_load)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_an_export_loads_strictly_into_the_plain_model(tmp_path, name):
    export(SAMPLE, tmp_path / name)
    (tmp_path / "any").touch()
    assert (tmp_path / name).stat().st_mode == (tmp_path / "any").stat().st_mode
    model, (expected, optimizer) = Mixed(), make(None)
    model.load_state_dict((torch.load if name == "model.pt" else load_file)(tmp_path / name), strict=True)
    train(expected, optimizer, range(2), same_data=True)
    assert_same(model.state_dict(), expected.state_dict())


def saves_shards(path):
    model, optimizer = make(3, model=partial(Mixed, width=200), bucket_mb=1)
    train(model, optimizer, range(1))
    deepcompile.save(path, model, optimizer)
    return deepcompile.full_state_dict(model)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_each_rank_writes_its_share_in_torchs_format(ranks, tmp_path):
    weights, _ = ranks.run(saves_shards, tmp_path)
    (data,) = tmp_path.glob("data-*")
    sizes = [file.stat().st_size for file in data.glob("*.distcp")]
    assert len(sizes) == 2 and max(sizes) < 0.6 * sum(sizes)
    dcp_to_torch_save(data, tmp_path / "all.pt")
    stored = torch.load(tmp_path / "all.pt")
    assert_same(stored["model.conv.weight"], weights["conv.weight"], tolerance=0)
    assert stored["optimizer.0.first.weight.exp_avg"].shape == (200, 200)


def saves_adapters(path, stage):
    model, optimizer = make(stage)
    train(model, optimizer, range(2))
    deepcompile.save(path, model, optimizer, trainable_only=True)
    other, other_optimizer = make(stage, seed=1)
    frozen = {k: v for k, v in deepcompile.full_state_dict(other).items() if k.startswith("frozen")}
    deepcompile.load(path, other, other_optimizer)
    assert_same(deepcompile.full_state_dict(other), deepcompile.full_state_dict(model) | frozen, tolerance=0)


def test_trainable_only(ranks, tmp_path):
    ranks.run(saves_adapters, tmp_path, 3)
    export(tmp_path, tmp_path / "adapters.pt")
    assert Mixed().state_dict().keys() - torch.load(tmp_path / "adapters.pt").keys() == {
        "frozen.weight",
        "frozen.bias",
    }


class Counter(Mixed):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def loads_weights_alone(path):
    model, optimizer = make(2, model=Counter)
    train(model, optimizer, range(1))
    model.count = 7
    deepcompile.save(path, model, optimizer)
    other, _ = make(3, 1, Counter, optimizer=None)
    other.first = compiled(other.first)  # adds _orig_mod to its keys
    before = torch.get_rng_state()
    deepcompile.load(path, other, None)
    assert other.count == 7 and torch.equal(torch.get_rng_state(), before)
    assert_same(deepcompile.full_state_dict(other), deepcompile.full_state_dict(model), tolerance=0)


def test_weights_and_extra_state_without_an_optimizer(ranks, tmp_path):
    ranks.run(loads_weights_alone, tmp_path)


def own_state_dicts(stage):
    (model, optimizer), (plain, plain_optimizer) = make(stage), make(None)
    train(model, optimizer, range(2), same_data=True)
    train(plain, plain_optimizer, range(2), same_data=True)
    for ours, theirs in ((model, plain), (optimizer, plain_optimizer)):
        try:
            state = ours.state_dict()
        except RuntimeError as error:
            assert stage > 0 and "deepcompile.save" in str(error)
        else:
            torch.testing.assert_close(state.get("state", state), theirs.state_dict().get("state", theirs.state_dict()))


@pytest.mark.parametrize("stage", [0, 3])
def test_stock_state_dicts_are_right_or_point_to_save(ranks, stage):
    ranks.run(own_state_dicts, stage)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_blocks_cover_any_flat_range(order):
    memory = torch.arange(24)
    whole = memory.view([(2, 3, 4)[dim] for dim in order]).permute([order.index(dim) for dim in range(3)])
    for start in range(25):
        for stop in range(start, 25):
            blocks = list(FlatRange(memory[start:stop], start, whole.shape, order).blocks())
            assert sum(block.numel() for _, block in blocks) == stop - start and len(blocks) <= 5
            for offsets, block in blocks:
                index = tuple(slice(at, at + size) for at, size in zip(offsets, block.shape, strict=True))
                assert torch.equal(whole[index], block)
