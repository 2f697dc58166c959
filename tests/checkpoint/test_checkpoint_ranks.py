"""The ranks that save are the ranks that hold the shards, and they save the same thing."""

import dataclasses
import itertools
import json
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpoint_models import Mixed, adam, make, train
from support import assert_same, on_ranks
from torch import nn

import deepcompile
from deepcompile._features.checkpoint import plan
from deepcompile._features.checkpoint.api import export
from deepcompile._features.checkpoint.manifest import MANIFEST, fingerprint


def saves_without_its_group(folder, replaced):
    rank = dist.get_rank()
    group = dist.new_group() if replaced else None  # and kept alive here
    model, optimizer = make(2, process_group=group)
    deepcompile.save(folder / "ck", model, optimizer, extra="good")
    weights = deepcompile.full_state_dict(model)
    dist.destroy_process_group()
    if replaced:
        dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    for call in (deepcompile.save, deepcompile.load):
        with pytest.raises(RuntimeError, match=r"has been destroyed.*Call destroy_process_group.. last"):
            call(folder / "ck", model, optimizer)
    plain = Mixed()
    assert deepcompile.load(folder / "ck", plain, None) == "good"
    assert_same(plain.state_dict(), weights, tolerance=0)


@pytest.mark.parametrize("replaced", [False, True])
def test_a_save_after_the_group_is_destroyed_is_refused(cpu_ranks, tmp_path, replaced):
    cpu_ranks.run(saves_without_its_group, tmp_path, replaced)
    cpu_ranks.restart()


@on_ranks(cpu=True)
def test_ranks_that_pass_different_things_are_refused(tmp_path):
    model, optimizer = make(2)
    train(model, optimizer, range(1))
    deepcompile.save(tmp_path, model, optimizer, extra="good")
    odd = dist.get_rank() == 1

    def refused(message, *args, **options):
        with pytest.raises(RuntimeError, match=message):
            deepcompile.save(tmp_path, *args, **options)

    refused("rank 0 has 1 optimizers, but rank 1 has 0 optimizers", model, None if odd else optimizer)
    refused("rank 1: optimizer 0 ", model, adam(Mixed()) if odd else optimizer)
    refused("frozen.(weight|bias).*the same model, optimizers and options", model, optimizer, trainable_only=odd)
    refused("the same model", model.first if odd else model.conv, None)
    refused("shape", nn.Linear(2, 2 + odd), None)
    if odd:
        del optimizer.state[model.gain]
    refused("optimizer.0.gain.exp_avg", model, optimizer)
    assert deepcompile.load(tmp_path, model, optimizer) == "good"


@on_ranks(cpu=True)
def test_parts_on_different_groups(tmp_path):
    rank = dist.get_rank()
    alone, twin = dist.new_subgroups(1)[0], dist.new_group()

    def parts(group, seed):
        return nn.ModuleList([make(2, seed, process_group=group)[0], make(3, seed)[0]])

    for group in (alone, twin):
        model, other = parts(group, 0), parts(group, 1)
        deepcompile.save(tmp_path / "all", model, None, extra=rank)
        assert deepcompile.load(tmp_path / "all", other, None) == rank
        assert_same(deepcompile.full_state_dict(other), deepcompile.full_state_dict(model), tolerance=0)

    model, other = parts(alone, rank), parts(alone, 9)
    for each in (model, nn.ModuleList([make(None, rank)[0], model[1]])):
        with pytest.raises(RuntimeError, match=r"rank 1 has other values of 0\.gain.*each prepared part by itself"):
            deepcompile.save(tmp_path / "all", each, None)
    deepcompile.save(tmp_path / str(rank), model[0], None)
    deepcompile.load(tmp_path / str(rank), other[0], None)
    assert_same(other[0].state_dict(), model[0].state_dict(), tolerance=0)


@on_ranks(4, cpu=True)
def test_replicas_of_a_shard_share_the_writing(tmp_path):
    pair, _ = dist.new_subgroups(2)
    half = make(
        3, model=lambda: nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))), optimizer=None, process_group=pair
    )[0]
    model = nn.ModuleList([half, make(0, model=lambda: nn.Linear(2, 2), optimizer=None)[0]])
    deepcompile.save(tmp_path, model, None)
    sizes = [file.stat().st_size for file in tmp_path.rglob("*.distcp")]
    assert len(sizes) == 4 and max(sizes) < 1.5 * min(sizes)
    export(tmp_path, out := tmp_path / f"{dist.get_rank()}.pt")  # which refuses a block that is there twice
    assert_same(torch.load(out), deepcompile.full_state_dict(model), tolerance=0)
    index = pickle.loads(next(tmp_path.rglob(".metadata")).read_bytes())
    assert sum(place.length for place in index.storage_data.values()) == sum(sizes)
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    crossed = nn.ModuleList([half, make(3, process_group=across)[0]])
    with pytest.raises(RuntimeError, match=r"don't hold each element of model\.1\..*one process group"):
        deepcompile.save(tmp_path / "crossed", crossed, None)


@on_ranks(cpu=True)
def test_buffers_with_equal_bytes_keep_their_own_shapes(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("seen", torch.zeros((2, 3) if dist.get_rank() else (3, 2)))
    deepcompile.save(tmp_path, model, None)
    model.seen.fill_(1)
    deepcompile.load(tmp_path, model, None)
    assert not model.seen.any()


@pytest.mark.parametrize("fault", ["gap", "overlap"])
def test_readers_refuse_blocks_that_dont_cover_a_tensor(tmp_path, fault):
    checkpoint = shutil.copytree(Path(__file__).parent / "sample_v1", tmp_path / "checkpoint")
    file = next(checkpoint.rglob(".metadata"))
    index = pickle.loads(file.read_bytes())
    chunks = index.state_dict_metadata["model.first.weight"].chunks
    if fault == "gap":
        chunks.pop()
    else:  # the number of elements stays right
        chunks[-1] = dataclasses.replace(chunks[-1], offsets=chunks[0].offsets)
    file.write_bytes(pickle.dumps(index))
    manifest = json.loads((checkpoint / MANIFEST).read_text())
    manifest["files"][file.name] = fingerprint(file)
    (checkpoint / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(RuntimeError, match=r"don't cover model\.first\.weight"):
        deepcompile.load(checkpoint, Mixed(), None)
    with pytest.raises(RuntimeError, match=r"don't cover model\.first\.weight"):
        export(checkpoint, tmp_path / "out.pt")


@pytest.mark.parametrize("shape", [(), (3,), (2, 2), (2, 1, 2)])
def test_coverage_agrees_with_counting_each_element(shape):
    spans = [[(start, size) for start in range(n + 1) for size in range(n + 1 - start)] for n in shape]
    boxes = [([start for start, _ in box], [size for _, size in box]) for box in itertools.product(*spans)]
    choose, outcomes = random.Random(0), set()
    for _ in range(2000):
        chosen, counts = choose.choices(boxes, k=choose.randrange(5)), torch.zeros(shape)
        for block in chosen:
            counts[tuple(slice(at, at + size) for at, size in zip(*block, strict=True))] += 1
        outcomes.add(expected := bool((counts == 1).all()))
        assert plan.covers(shape, chosen) == expected
    assert outcomes == {False, True}
