"""A background save holds the state at the call, and is all or nothing, whatever the job does next."""

import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoint_models import Mixed, held_writer, make, train
from support import RankError, assert_same, device, on_ranks
from torch import nn
from usage.commands import GLOO, run

import deepcompile
from deepcompile._features.checkpoint import staging, writer
from deepcompile._features.checkpoint.api import export
from deepcompile._features.checkpoint.manifest import MANIFEST

BF16 = {"param_dtype": torch.bfloat16}


def resumes_from_the_call(path, stage, options):
    """The writer starts only after more steps and edits."""
    model, optimizer = make(stage, model=partial(Mixed, noisy=True), **options)
    for steps in (range(0), range(2), range(4, 6)):  # the first save has no optimizer state; the last reuses buffers
        train(model, optimizer, steps)
        with deepcompile.gathered(model), torch.no_grad():
            model.conv.bias[0] = 0.25  # an edit wins over its master
        weights = deepcompile.full_state_dict(model)
        extra = {"steps": [*steps], "seen": torch.zeros(2, device=device())}
        with held_writer():
            future = deepcompile.save(path, model, optimizer, extra, background=True)
            extra["steps"].append(9)
            extra["seen"] += 1
            losses = train(model, optimizer, range(2, 4))
            later = deepcompile.full_state_dict(model)
            assert not future.done() and not future.cancel()
        assert future.result() is None
        resumed = make(stage, 1, partial(Mixed, noisy=True), **options)
        loaded = deepcompile.load(path, *resumed)
        assert loaded["steps"] == [*steps] and not loaded["seen"].any()
        assert_same(deepcompile.full_state_dict(resumed[0]), weights, tolerance=0)
        assert train(*resumed, range(2, 4)) == losses
        assert_same(deepcompile.full_state_dict(resumed[0]), later, tolerance=0)


@pytest.mark.parametrize(
    ("world", "stage", "options"),
    [
        (1, None, {}),
        (2, 0, {}),
        (2, 3, {"offload_optimizer": True, **BF16}),
        (4, 2, {"shard_size": 2, **BF16}),
        (5, 3, BF16),
    ],
)
def test_the_checkpoint_holds_the_state_at_the_call(ranks, tmp_path, world, stage, options):
    ranks.run(resumes_from_the_call, tmp_path, stage, options, world=world)


@on_ranks(3)
def test_the_files_are_those_of_a_blocking_save(tmp_path):
    model, optimizer = make(3, **BF16)
    train(model, optimizer, range(1))
    deepcompile.save(tmp_path / "background", model, optimizer, background=True)
    assert deepcompile.save(tmp_path / "blocking", model, optimizer) is None
    ours, theirs = (
        {file.name: file.read_bytes() for file in (tmp_path / name).rglob("*.distcp")}
        for name in ("background", "blocking")
    )
    assert len(ours) == dist.get_world_size() and ours == theirs


def buffers_of(model):
    return dict(staging._kept[model]._buffers)


@on_ranks()
def test_each_value_is_copied_by_one_rank_into_buffers_that_are_reused(tmp_path):
    model = make(0, model=lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), optimizer=None)[0]
    deepcompile.save(tmp_path, model, None)
    assert model not in staging._kept
    with torch.inference_mode():
        deepcompile.save(tmp_path, model, None, background=True)
    first = buffers_of(model)
    deepcompile.save(tmp_path, model, None, background=True).result()
    assert all(buffer is first[key] for key, buffer in buffers_of(model).items())
    assert sum(map(len, first.values())) == 2 * (8 * 8 + 8)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(1)
def test_a_gpu_may_change_the_weights_at_once(tmp_path, stage):
    model = make(stage, model=lambda: nn.Linear(8192, 8192), optimizer=None, bucket_mb=512)[0]
    side = torch.cuda.Stream()
    for _ in range(2):
        weights = deepcompile.full_state_dict(model)
        torch.cuda._sleep(10**8)  # the copies queue behind this
        future = deepcompile.save(tmp_path, model, None, background=True)
        with torch.cuda.stream(side), deepcompile.gathered(model), torch.no_grad():
            model.weight.add_(1)
        torch.cuda.synchronize()
        future.result()
        assert all(buffer.is_pinned() for buffer in buffers_of(model).values())
        plain = nn.Linear(8192, 8192)
        deepcompile.load(tmp_path, plain, None)
        assert_same(plain.state_dict(), weights, tolerance=0)


@pytest.mark.gpu
@on_ranks(1)
def test_the_writer_never_waits_for_the_gpu(tmp_path):
    model, optimizer = make(3, **BF16)
    train(model, optimizer, range(1))
    with held_writer():
        future = deepcompile.save(tmp_path, model, optimizer, background=True)
        torch.cuda.set_sync_debug_mode("error")
    try:
        future.result()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("call", ["save", "background save", "load", "export"])
@on_ranks()
def test_later_calls_wait_for_the_writer(tmp_path, call):
    model, optimizer = make(2)
    calls = {
        "save": lambda: deepcompile.save(tmp_path / "other", model, optimizer),
        "background save": lambda: deepcompile.save(tmp_path / "other", model, optimizer, background=True).result(),
        "load": lambda: deepcompile.load(tmp_path / "other/../ck", model, optimizer),
        "export": lambda: export(tmp_path / "ck", tmp_path / f"{dist.get_rank()}.pt"),
    }
    deepcompile.save(tmp_path / "other", model, optimizer)
    with held_writer() as release:
        future = deepcompile.save(tmp_path / "ck", model, optimizer, background=True)
        deepcompile.load(tmp_path / "other", model, optimizer)  # another folder needn't wait
        exception = future.exception
        with mock.patch.object(future, "exception", lambda: (release(), exception())[1]):  # only waiting frees it
            calls[call]()
        assert future.done()


@on_ranks()
def test_the_writer_uses_neither_the_group_nor_the_current_directory(tmp_path):
    model, optimizer = make(2)
    before = os.getcwd()
    with (
        mock.patch.object(deepcompile._zero.ranks.peers.Peers, "group", property(in_main_thread_only)),
        held_writer() as go,
    ):
        os.chdir(tmp_path)
        future = deepcompile.save("ck", model, optimizer, "here", background=True)
        os.chdir(before)
        go()
        future.result()
    assert deepcompile.load(tmp_path / "ck", model, optimizer) == "here"


def in_main_thread_only(peers):
    assert threading.current_thread() is threading.main_thread()
    return peers._group()


@pytest.mark.parametrize(
    ("asks", "then"),
    [((), deepcompile.load), ((0,), deepcompile.save), ((0, 1, 2), None)],
    ids=["nobody asks", "rank 0 asks", "all ask"],
)
@on_ranks(3, cpu=True)
def test_a_full_disk_on_one_rank_is_raised_once_on_all(tmp_path, asks, then):
    model, optimizer = make(2, model=partial(Mixed, width=200), bucket_mb=1)
    deepcompile.save(tmp_path, model, optimizer, "good")
    files, before = set(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch("logging.Logger.error") as logged:
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
        future = deepcompile.save(tmp_path, model, optimizer, "lost", background=True)
        future.exception()
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    cause = r"earlier checkpoint is intact. rank 1: .*(too large|disk full)"
    assert "is intact" in str(logged.call_args)
    if dist.get_rank() in asks:
        with pytest.raises(RuntimeError, match=cause):
            future.result()
    if len(asks) < 3:
        with pytest.raises(RuntimeError, match=f"earlier background save failed, so this call did nothing.*{cause}"):
            then(tmp_path, model, optimizer)
    assert deepcompile.load(tmp_path, model, optimizer) == "good" and set(tmp_path.rglob("*")) == files
    deepcompile.save(tmp_path, model, optimizer, "next", background=True)
    assert deepcompile.load(tmp_path, model, optimizer) == "next"


@on_ranks(cpu=True)
def test_bad_input_is_refused_at_the_call(tmp_path):
    model, optimizer = make(2)
    with pytest.raises(RuntimeError, match="rank 0 has background=False, but rank 1 has background=True"):
        deepcompile.save(tmp_path, model, optimizer, background=dist.get_rank() == 1)
    with pytest.raises(RuntimeError, match=r"rank 1: extra .*can't be loaded safely"):
        deepcompile.save(tmp_path, model, optimizer, Mixed() if dist.get_rank() else None, background=True)
    assert not os.listdir(tmp_path)


def saves_twice(path, victim, target):
    """The second writer is killed. Those of the other ranks must notice."""
    model, optimizer = make(2)
    train(model, optimizer, range(1))
    deepcompile.save(path, model, optimizer, deepcompile.full_state_dict(model), background=True).result()
    train(model, optimizer, range(1))
    if dist.get_rank() == victim:
        mock.patch(target, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)).start()
    with pytest.raises(RuntimeError, match=r"is intact.*Another rank has died"):
        deepcompile.save(path, model, optimizer, background=True).result()
    (path / f"told {dist.get_rank()}").touch()


@pytest.mark.parametrize(("victim", "target"), [(3, "RangeTensor.__get_tensor_shard__"), (0, "commit")])
def test_a_killed_writer_leaves_the_previous_checkpoint(cpu_ranks, tmp_path, victim, target):
    with mock.patch("support.pool.GRACE_SECONDS", 60), pytest.raises(RankError, match=f"rank {victim} died"):
        cpu_ranks.run(saves_twice, tmp_path, victim, f"{writer.__name__}.{target}", world=4)
    assert len(list(tmp_path.glob("told *"))) == 3
    plain = Mixed()
    weights = deepcompile.load(tmp_path, plain, None)
    assert_same(plain.state_dict(), weights, tolerance=0)


ENDS_AT_ONCE = """
import sys, threading, torch, deepcompile
from deepcompile._features.checkpoint import writer

def after_the_script(*args, write=writer.write_checkpoint):
    threading.main_thread().join()
    write(*args)

writer.write_checkpoint = after_the_script
deepcompile.init_distributed()
model = torch.nn.Linear(4, 4)
deepcompile.prepare(model, None, zero_stage=3)
deepcompile.save(sys.argv[1], model, None, deepcompile.full_state_dict(model), background=True)
del model
torch.distributed.destroy_process_group()
sys.exit()
"""


def test_the_exit_waits_for_the_writer(tmp_path):
    (tmp_path / "job.py").write_text(ENDS_AT_ONCE)
    run(GLOO, tmp_path / "job.py", tmp_path / "ck")
    assert (tmp_path / "ck" / MANIFEST).exists()
    plain = nn.Linear(4, 4)
    weights = deepcompile.load(tmp_path / "ck", plain, None)
    assert_same(plain.state_dict(), weights, tolerance=0)


@on_ranks(cpu=True)
def test_a_forked_child_has_no_writer_and_a_finished_one_no_sockets(tmp_path):
    model, optimizer = make(2)
    deepcompile.save(tmp_path / "ck", model, optimizer, background=True).result()
    descriptors = len(os.listdir("/proc/self/fd"))
    with held_writer():
        future = deepcompile.save(tmp_path / "ck", model, optimizer, background=True)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            deepcompile._features.checkpoint.background.wait_for_writer()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    future.result()
    assert len(os.listdir("/proc/self/fd")) == descriptors


@on_ranks(cpu=True)
def test_saves_leave_no_more_keys_in_the_store(tmp_path):
    model, store, counts = make(2)[0], dist.group.WORLD.get_group_store(), set()
    for _ in range(3):
        deepcompile.save(tmp_path, model, None, background=True).result()
        store.check(["a file store catches up when it is read"])
        counts.add(store.num_keys())
        dist.barrier()
    assert len(counts) == 1


FAILS_LAST = """
import atexit, sys, torch
atexit.register(print, "exit handlers ran")
import deepcompile

config = {"train_batch_size": 1, "checkpoint": {"writer": {"decoupled": True}}}
engine = deepcompile.initialize(model=torch.nn.Linear(4, 4), config=config)[0]
(log := open(sys.argv[1] + "/log", "w")).write("never closed")
engine.save_checkpoint(sys.argv[1], "tag")
"""


def test_a_failed_last_save_fails_the_script(tmp_path):
    (tmp_path / "latest").mkdir()
    output = run(sys.executable, "-c", FAILS_LAST, tmp_path, succeeds=False)
    assert "exit status is 1" in output and "exit handlers ran" in output
    assert (tmp_path / "log").read_text() == "never closed"


def saves_and_ends(path, ending):
    future = deepcompile.save(path, nn.Linear(2, 2), None, background=True)
    with contextlib.suppress(RuntimeError):
        ending(future)


@on_ranks(1, cpu=True, group=False)
def test_a_child_process_fails_unless_it_was_told(tmp_path):
    def status(folder, ending):
        child = multiprocessing.get_context("fork").Process(target=saves_and_ends, args=(tmp_path / folder, ending))
        child.start()
        child.join()
        return child.exitcode

    (tmp_path / "bad" / MANIFEST).mkdir(parents=True)
    assert status("bad", lambda future: None) == 1
    assert status("bad", lambda future: future.add_done_callback(lambda done: done.result())) == 1
    assert status("good", lambda future: future.add_done_callback(lambda done: 1 / 0)) == 1
    assert status("good", lambda future: None) == status("bad", lambda future: future.result()) == 0
    assert status("bad", lambda future: deepcompile.save(tmp_path / "good", nn.Linear(2, 2), None)) == 0
