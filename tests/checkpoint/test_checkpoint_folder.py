"""A checkpoint's folder: what a save removes, jobs that share it, its manifest, and how it is named."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from checkpoint_models import Mixed
from support import RankError, assert_same

import deepcompile
from deepcompile._features.checkpoint import reader, writer
from deepcompile._features.checkpoint.api import export
from deepcompile._features.checkpoint.manifest import MANIFEST


@pytest.fixture
def old(tmp_path):
    """A checkpoint of the first release, whose manifest has no checksum."""
    return shutil.copytree(Path(__file__).parent / "sample_v1", tmp_path / "old")


def save(path, version):
    model = Mixed()
    model.gain.data.fill_(version)
    deepcompile.save(path, model, None, extra=version)


def load(path):
    model = Mixed()
    version = deepcompile.load(path, model, None)
    assert model.gain == version
    return version


def contents(*folders):
    return {file: file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file()}


def test_a_save_removes_only_what_a_save_made(old, tmp_path):
    (data,) = old.glob("data-*")
    save(tmp_path / "other", 0)
    (foreign,) = (tmp_path / "other").glob("data-*")
    shutil.copytree(foreign, old / foreign.name)
    shutil.copytree(data, old / "data-0123456789abcdef")
    (old / "data-aaaaaaaaaaaaaaaa").mkdir()
    (old / "data-bbbbbbbbbbbbbbbb").symlink_to(foreign)
    made = {*data.iterdir(), old / MANIFEST}
    for name in ("data-9f86d081884c7d65/train.arrow", ".a.1234.partial", data / "rank2.pt", data / "notes/rank0.pt"):
        (old / name).parent.mkdir(exist_ok=True)
        (old / name).write_text("mine")
    mine = {file: value for file, value in contents(tmp_path).items() if file not in made}
    for version in (1, 2):
        save(old, version)
    current = old / json.loads((old / MANIFEST).read_text())["data"]
    left = {file: value for file, value in contents(tmp_path).items() if current not in file.parents}
    assert left == mine | {old / MANIFEST: mock.ANY}
    assert (old / "data-aaaaaaaaaaaaaaaa").is_dir() and (old / "data-bbbbbbbbbbbbbbbb").is_symlink()


def test_a_save_removes_the_data_that_it_replaces_but_no_copy_of_it(old, tmp_path):
    (data,) = old.glob("data-*")
    backup = shutil.copytree(data, tmp_path / "backup")
    save(old, 1)
    assert len(os.listdir(old)) == 2 and not data.exists()
    (linked,) = old.glob("data-*")
    linked.symlink_to(linked.rename(tmp_path / "moved"))
    shutil.copytree(backup, data)
    before = contents(data, tmp_path / "moved")
    save(old, 2)
    assert contents(data, tmp_path / "moved") == before


def test_a_users_file_with_the_manifests_name_is_kept(tmp_path):
    (tmp_path / MANIFEST).write_text('{"zero_stage": 2}')
    with pytest.raises(RuntimeError, match=f"{MANIFEST} is not a manifest.*Move it away"):
        save(tmp_path, 1)
    assert contents(tmp_path) == {tmp_path / MANIFEST: b'{"zero_stage": 2}'}
    (tmp_path / MANIFEST).unlink()
    save(tmp_path, 1)
    (tmp_path / MANIFEST).write_bytes((tmp_path / MANIFEST).read_bytes()[:-20])
    save(tmp_path, 2)  # a damaged manifest doesn't stop the run
    assert load(tmp_path) == 2


@contextlib.contextmanager
def paused_in(owner, name, job, *args):
    """Runs `job` in a thread, up to its first call of `owner.name`. Yields its future, and a way to let it go on."""
    arrived, resume, original = threading.Event(), threading.Event(), getattr(owner, name)

    def pause(*args, **kwargs):
        if not arrived.is_set():
            arrived.set()
            resume.wait()
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, pause), ThreadPoolExecutor() as threads:
        try:
            future = threads.submit(job, *args)
            assert arrived.wait(60)
            yield future, resume.set
        finally:
            resume.set()


def run_while_paused(resume, job, *args):
    """Runs `job`, and resumes the paused one only if `job` has to wait for it."""
    flock = fcntl.flock

    def waits(descriptor, kind):
        try:
            flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            resume()
            flock(descriptor, kind)

    with mock.patch("fcntl.flock", waits):
        return job(*args)


def test_a_second_writer_waits(tmp_path):
    with paused_in(writer, "fingerprint", save, tmp_path, 1) as (first, resume):
        run_while_paused(resume, save, tmp_path, 2)
    first.result()
    assert load(tmp_path) == 2 and len(os.listdir(tmp_path)) == 2


def test_a_writer_waits_for_a_reader(tmp_path):
    save(tmp_path, 1)
    with paused_in(reader, "fingerprint", load, tmp_path) as (loaded, resume):
        run_while_paused(resume, save, tmp_path, 2)
    assert (loaded.result(), load(tmp_path)) == (1, 2)


@pytest.mark.parametrize("place", [(writer.dcp.DefaultSavePlanner, "resolve_data"), (json, "dumps"), (os, "replace")])
def test_without_locks_the_overtaken_writer_is_refused(tmp_path, place):
    save(tmp_path, 0)
    unsupported = mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "no locks"))
    with unsupported, paused_in(*place, save, tmp_path, 1) as (first, _):
        save(tmp_path, 2)
    with pytest.raises(RuntimeError, match="nother job"):
        first.result()
    assert load(tmp_path) == 2 and len(os.listdir(tmp_path)) == 2


def test_without_locks_the_overtaken_reader_is_told_to_try_again(tmp_path):
    save(tmp_path, 1)
    with mock.patch("fcntl.flock"), paused_in(reader.Checkpoint, "read", load, tmp_path) as (loaded, _):
        save(tmp_path, 2)
    with pytest.raises(RuntimeError, match="try again"):
        loaded.result()
    assert load(tmp_path) == 2


def forks_and_is_killed(path, pid_file):
    def fork(file):
        if (child := os.fork()) == 0:
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                if os.path.exists(link := f"/proc/self/fd/{descriptor}") and not os.path.isdir(link):
                    os.close(descriptor)  # or the pool would not see its rank die
            signal.alarm(60)
            signal.pause()
        pid_file.write_text(str(child))
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(writer, "fingerprint", fork):
        save(path, 1)


def test_a_killed_writers_child_blocks_nobody(cpu_ranks, tmp_path):
    with pytest.raises(RankError, match="rank 0 died"):
        cpu_ranks.run(forks_and_is_killed, tmp_path / "ck", tmp_path / "pid", world=1)
    try:
        run_while_paused(lambda: pytest.fail("the folder is still locked"), save, tmp_path / "ck", 2)
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert load(tmp_path / "ck") == 2 and len(os.listdir(tmp_path / "ck")) == 2


def assert_manifest_is_named(path, fields):
    original = (path / MANIFEST).read_text()
    (path / MANIFEST).write_text(json.dumps(json.loads(original) | fields))
    with pytest.raises(RuntimeError, match=MANIFEST):
        deepcompile.load(path, Mixed(), None)
    with pytest.raises(RuntimeError, match=MANIFEST):
        export(path, path / "out.pt")
    (path / MANIFEST).write_text(original)


def test_an_edited_manifest_is_named(tmp_path):
    save(tmp_path, 1)
    for fields in ({"tied": {"second.weight": "frozen.weight"}}, {"tied": {}}, {"world_size": 3}, {"omitted": ["a"]}):
        assert_manifest_is_named(tmp_path, fields)
    (tmp_path / MANIFEST).write_text(json.dumps(json.loads((tmp_path / MANIFEST).read_text()), sort_keys=True))
    assert load(tmp_path) == 1


def test_a_manifest_without_a_checksum_is_checked_against_the_data(old):
    files = json.loads((old / MANIFEST).read_text())["files"]
    for fields in (
        {"version": 0},
        {"data": "data-0000000000000000"},
        {"world_size": 3},
        {"world_size": 1},
        {"world_size": 1, "files": {name: value for name, value in files.items() if "1" not in name}},
        {"files": {name: value for name, value in files.items() if name != "__1_0.distcp"}},
        {"tied": {"second.weight": "absent.weight"}},
        {"tied": {"second.weight": ["first.weight"]}},
        {"tied": {"frozen.weight": "first.weight"}},
        {"omitted": ["gain"]},
        {"omitted": ["second.weight"]},
    ):
        assert_manifest_is_named(old, fields)


def test_paths_may_start_with_a_tilde_but_are_no_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save("~/ck", 1)
    assert load(Path("~/ck")) == 1
    export("~/ck", "~/model.safetensors")
    first, second = Mixed(), Mixed()
    deepcompile.load("~/model.safetensors", first, None)
    deepcompile.load(tmp_path / "home/ck", second, None)
    assert_same(first.state_dict(), second.state_dict(), tolerance=0)
    with pytest.raises(ValueError, match="is a URL"):
        save("s3://bucket/ck", 1)
    assert os.listdir(tmp_path) == ["home"]


def test_an_export_doesnt_replace_a_file_of_its_checkpoint(old):
    with pytest.raises(ValueError, match="is a file of the checkpoint"):
        export(old, next(old.rglob("rank0.pt")))
    assert "extra" in torch.load(next(old.rglob("rank0.pt")))
