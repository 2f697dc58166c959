"""Making and ending process groups: sweeps, forked workers, and a control group that can't connect."""

import gc
import os
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from core.ranks.launchers import TORCHRUN, launched, meeting_at, take_a_rank
from support import check, on_ranks, start, train
from usage.commands import free_port

import deepcompile


def join(path, rank):
    dist.init_process_group("gloo", init_method=path.as_uri(), rank=rank, world_size=2, timeout=timedelta(seconds=60))


def leave():
    dist.barrier()
    dist.destroy_process_group()


def collect_garbage(worker):
    gc.collect()


def sweep_with_workers(folder):
    rank = take_a_rank(folder)
    gc.disable()  # so that each trial's worker inherits the dead models of the trials before
    try:
        for stage in (2, 3, 0):
            join(folder / f"store{stage}", rank)
            run = start(stage, compiler=None)
            run.cycle = run
            loader = torch.utils.data.DataLoader(
                range(2), num_workers=1, worker_init_fn=collect_garbage, multiprocessing_context="fork"
            )
            assert [batch.item() for batch in loader] == [0, 1]
            train(run, 1)
            leave()
    finally:
        gc.enable()


def test_a_forked_worker_survives_the_models_of_earlier_trials(cpu_ranks, tmp_path):
    cpu_ranks.run(sweep_with_workers, tmp_path, group=False)


def sockets_after_each_trial(folder, keep_models):
    rank, kept, counts = take_a_rank(folder), [], []
    for trial in range(3):
        join(folder / f"store{trial}", rank)
        kept.append(start(2, compiler=None))
        leave()
        if not keep_models:
            kept.clear()
        gc.collect()
        counts.append(psutil.Process().num_fds())
    assert counts == [counts[0]] * 3


def test_the_control_group_ends_with_the_last_model(cpu_ranks, tmp_path):
    cpu_ranks.run(sockets_after_each_trial, tmp_path, keep_models=False, group=False)


def test_the_control_group_ends_with_its_process_group(cpu_ranks, tmp_path):
    cpu_ranks.run(sockets_after_each_trial, tmp_path, keep_models=True, group=False)


def use_a_model_of_the_trial_before(folder):
    rank = take_a_rank(folder)
    join(folder / "first", rank)
    run = start(2, compiler=None)
    run.loss(0).backward()
    leave()
    join(folder / "second", rank)
    with pytest.raises(RuntimeError, match="process group has been destroyed"):
        run.clip(1.0)
    leave()


def test_a_model_never_talks_on_a_later_group(cpu_ranks, tmp_path):
    cpu_ranks.run(use_a_model_of_the_trial_before, tmp_path, group=False)


def sweep_under_torchrun(port, folder):
    rank = take_a_rank(folder)
    with launched(f"{TORCHRUN} {meeting_at(port)} TORCHELASTIC_RUN_ID=job", rank):
        for trial in range(3):
            deepcompile.init_distributed("gloo", timeout=10)
            store = dist.group.WORLD.get_group_store()
            assert not store.check([f"rank {rank} was here"]), f"trial {trial} sees the keys of an earlier one"
            store.set(f"rank {rank} was here", "")
            train(start(2, compiler=None), 1)
            leave()


def test_each_trial_under_torchrun_gets_fresh_keys(cpu_ranks, tmp_path):
    cpu_ranks.run(sweep_under_torchrun, free_port(), tmp_path, group=False)


@on_ranks(cpu=True, fresh=True)
def test_a_control_group_that_cannot_connect_names_the_remedy_on_every_rank():
    group = dist.new_group(timeout=timedelta(minutes=30))
    deepcompile._zero.ranks.ranks._coordinators.clear()  # that of an earlier test would serve this group too
    # Rank 1 fails at once, as one that finds nobody at a loopback address does. Rank 0 is left waiting.
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="missing0" if dist.get_rank() else "lo"),
        mock.patch.object(deepcompile._zero.ranks.ranks, "_CONNECT_SECONDS", 1),
        pytest.raises(RuntimeError, match=f"rank {dist.get_rank()}: can't connect.*set GLOO_SOCKET_IFNAME"),
    ):
        start(2, process_group=group)
    check(2, compiler=None, process_group=group)


def backward(run):
    run.loss(9).backward()


def clip(run):
    run.clip(1.0)


def step(run):
    run.optimizer.step()


def read_weights(run):
    run.weights()


def outlive_a_peer(folder, stage, call):
    rank = take_a_rank(folder)
    join(folder / "store", rank)
    run = start(stage, compiler=None)
    train(run, 3)
    run.loss(3).backward()
    dist.barrier()
    if rank == 1:  # to its peer, closed connections are a death
        return dist.destroy_process_group()
    with pytest.raises(RuntimeError, match=r"rank 0: gave up waiting.*Another rank has died"):
        call(run)


@pytest.mark.parametrize(("stage", "call"), [(2, backward), (3, backward), (2, clip), (2, step), (3, read_weights)])
def test_a_dead_peer_is_named_by_every_call(cpu_ranks, tmp_path, stage, call):
    cpu_ranks.run(outlive_a_peer, tmp_path, stage, call, group=False)
    cpu_ranks.restart()
