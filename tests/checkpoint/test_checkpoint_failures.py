"""A failed save keeps the previous checkpoint, and a failed load keeps the model."""

import argparse
import json
import os
import pickle
import resource
import shutil
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoint_models import Mixed, adam, make, train
from support import RankError, assert_same

import deepcompile
from deepcompile._features.checkpoint import writer
from deepcompile._features.checkpoint.api import export
from deepcompile._features.checkpoint.manifest import MANIFEST, fingerprint


def saves(path, version):
    model, optimizer = make(2, seed=version)
    train(model, optimizer, range(1))
    deepcompile.save(path, model, optimizer, extra=version)
    return deepcompile.full_state_dict(model)


def loads(path):
    model, optimizer = make(2, seed=99)
    return deepcompile.load(path, model, optimizer), deepcompile.full_state_dict(model)


def assert_holds(ranks, path, version, weights):
    for extra, loaded in ranks.run(loads, path):
        assert extra == version
        assert_same(loaded, weights, tolerance=0)


def is_killed_before_the_commit(path):
    def die(*args, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == 0:
        mock.patch.object(writer, "commit", die).start()
    saves(path, 2)


def test_a_killed_save_leaves_the_previous_checkpoint(cpu_ranks, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    weights, _ = cpu_ranks.run(saves, tmp_path, 1)
    with pytest.raises(RankError, match="rank 0 died"):
        cpu_ranks.run(is_killed_before_the_commit, tmp_path)
    assert_holds(cpu_ranks, tmp_path, 1, weights)
    weights, _ = cpu_ranks.run(saves, tmp_path, 3)
    assert_holds(cpu_ranks, tmp_path, 3, weights)
    assert sorted(file.name[:4] for file in tmp_path.iterdir()) == ["data", "deep", "note"]


def runs_out_of_space(path, limit):
    model, optimizer = make(2, model=partial(Mixed, width=200), bucket_mb=1)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    with pytest.raises(RuntimeError, match=r"earlier checkpoint is intact. rank 1: .*(too large|disk full)"):
        deepcompile.save(path, model, optimizer)
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("limit", [1000, 50_000], ids=["in the rank's file", "among the shards"])
def test_a_full_disk_leaves_the_previous_checkpoint(cpu_ranks, tmp_path, limit):
    weights, _ = cpu_ranks.run(saves, tmp_path, 1)
    files = set(tmp_path.rglob("*"))
    cpu_ranks.run(runs_out_of_space, tmp_path, limit)
    assert set(tmp_path.rglob("*")) == files
    assert_holds(cpu_ranks, tmp_path, 1, weights)


def save_is_refused(path):
    model, optimizer = make(2)
    with pytest.raises(RuntimeError, match=r"rank 1: .* is not the folder that rank 0 saves to"):
        deepcompile.save(path / str(dist.get_rank()), model, optimizer)
    with pytest.raises(RuntimeError, match=r"(?s)rank 1: extra .*Namespace"):
        deepcompile.save(path, model, optimizer, extra=argparse.Namespace() if dist.get_rank() else None)
    with pytest.raises(RuntimeError, match="optimizer"):
        deepcompile.save(path, model, make(2)[1])


def test_a_save_that_could_not_be_loaded_is_refused(ranks, tmp_path):
    ranks.run(save_is_refused, tmp_path)
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def load_is_refused(path, message, model=Mixed, optimizer=adam):
    runs = [make(3, 5, model, optimizer) for _ in range(2)]
    for run in runs:
        train(*run, range(1))
    with pytest.raises(RuntimeError, match=message):
        deepcompile.load(path[dist.get_rank()] if isinstance(path, list) else path, *runs[0])
    assert train(*runs[0], range(1, 3)) == train(*runs[1], range(1, 3))
    assert_same(*(deepcompile.full_state_dict(module) for module, _ in runs), tolerance=0)


@pytest.fixture
def checkpoint(cpu_ranks, tmp_path):
    cpu_ranks.run(saves, tmp_path / "checkpoint", 1)
    return tmp_path / "checkpoint"


def cut(file):
    file.write_bytes(file.read_bytes()[:-20])


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("__0_0.distcp", flip),
        ("__1_0.distcp", Path.unlink),
        (".metadata", cut),
        ("rank1.pt", cut),
        ("deepcompile.json", cut),
    ],
)
def test_a_damaged_file_is_named(cpu_ranks, checkpoint, name, damage):
    damage(next(checkpoint.rglob(name)))
    cpu_ranks.run(load_is_refused, checkpoint, name)
    with pytest.raises((RuntimeError, OSError), match=name):
        export(checkpoint, checkpoint.parent / "out.pt")
    assert not (checkpoint.parent / "out.pt").exists()


def edit_manifest(checkpoint, edit):
    manifest = json.loads((checkpoint / MANIFEST).read_text())
    edit(manifest)
    (checkpoint / MANIFEST).write_text(json.dumps(manifest))


def test_foreign_paths_are_named(cpu_ranks, checkpoint, tmp_path):
    torch.save(Mixed().state_dict(), tmp_path / "plain.pt")
    cpu_ranks.run(load_is_refused, tmp_path / "plain.pt", "plain.pt .*not a safetensors file")
    cpu_ranks.run(load_is_refused, tmp_path / "absent", "absent doesn't exist")
    cpu_ranks.run(saves, tmp_path / "other", 2)
    cpu_ranks.run(load_is_refused, [checkpoint, tmp_path / "other"], "different checkpoints")
    edit_manifest(checkpoint, lambda manifest: manifest.update(version=2))
    cpu_ranks.run(load_is_refused, checkpoint, "format version 2. Upgrade")


def grown():
    model = Mixed()
    model.added = torch.nn.Parameter(torch.ones(2))
    return model


def shrunk():
    model = Mixed()
    del model.unused
    return model


def more_tied():
    model = Mixed()
    model.second.bias = model.conv.bias
    return model


def one_group(model):
    return torch.optim.AdamW(model.parameters())


@pytest.mark.parametrize(
    ("message", "options"),
    [
        (r"shift has shape \(5,\) in the file, but \(6,\)", {"model": partial(Mixed, width=6)}),
        ("lacks added", {"model": grown}),
        ("has no unused", {"model": shrunk}),
        ("conv.bias and second.bias", {"model": more_tied}),
        ("AdamW.*SGD", {"optimizer": partial(adam, cls=torch.optim.SGD)}),
        ("groups", {"optimizer": one_group}),
    ],
)
def test_another_models_checkpoint_is_refused(cpu_ranks, checkpoint, message, options):
    cpu_ranks.run(load_is_refused, checkpoint, message, **options)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", [".metadata", "rank0.pt"])
def test_loading_runs_no_code_from_the_files(tmp_path, name):
    checkpoint = shutil.copytree(Path(__file__).parent / "sample_v1", tmp_path / "checkpoint")
    file, payload = next(checkpoint.rglob(name)), MakesFolder(tmp_path / "ran")
    file.write_bytes(pickle.dumps(payload)) if name == ".metadata" else torch.save(payload, file)
    edit_manifest(checkpoint, lambda manifest: manifest["files"].update({name: fingerprint(file)}))
    with pytest.raises(RuntimeError, match=name):
        deepcompile.load(checkpoint, Mixed(), None)
    assert not (tmp_path / "ran").exists()
