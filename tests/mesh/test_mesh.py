"""shard_size: shards within groups of neighbouring ranks, and replicas across them."""

import functools
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from core.ranks.test_agreement import steps
from core.ranks.test_ranks_differ import decaying
from core.ranks.test_settling import Towers, train_and_log
from engine.engines import make_engine, micro_step, notices, weights
from support import TINY_BUCKET_MB, against_eager, assert_same, check, device, on_ranks, start, train
from support.models import WIDTH, Decoder, Heads, Mlp, Routed, Stack
from support.sockets import bytes_by_sender, connections
from torch import nn

import deepcompile
from deepcompile._zero.ranks import launch_order
from deepcompile._zero.ranks.ranks import Ranks
from deepcompile._zero.registry import prepared_state


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def accumulate_and_clip(run):
    for step in range(5):
        with run.no_sync():
            run.loss(step).backward()
        run.loss(step + 10).backward()
        if step == 3:  # a step may also end inside no_sync(), or have several backwards outside it
            run.loss(step + 20).backward()
            with run.no_sync():
                run.loss(step + 30).backward()
        run.record("norm", run.clip(0.05))
        run.step()


def matches_eager(stage, shard_size, model, optimizer):
    check(stage, accumulate_and_clip, model, optimizer, compiler=None, shard_size=shard_size, bucket_mb=TINY_BUCKET_MB)


@pytest.mark.parametrize(("stage", "model"), [(1, Routed), (2, Heads), (3, Decoder)])
def test_two_replicas_of_two_shards(ranks, stage, model):
    ranks.run(matches_eager, stage, 2, model, adam if model is Decoder else decaying, world=4)


def test_six_ranks_cut_either_way(cpu_ranks):
    for stage, shard_size, model in [(1, 2, Heads), (3, 3, Routed)]:
        cpu_ranks.run(matches_eager, stage, shard_size, model, decaying, world=6)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks()
def test_shards_of_one_rank_are_whole(stage):
    matches_eager(stage, 1, Decoder, adam)


def stock_idioms(run):
    for step in range(3):
        with run.no_sync():
            run.loss(step).backward()
        if step == 1:
            run.optimizer.zero_grad(set_to_none=False)
        run.loss(step + 10).backward()
        run.record("norm", torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.05))
        run.record("read", run.model.first.weight.grad.clone())
        run.step()
        with torch.no_grad(), run.gathered():
            run.model.first.bias.mul_(0.5)


@pytest.mark.parametrize(
    ("stage", "options"),
    [(1, {"offload_optimizer": True, "compiler": None}), (3, {"debug": True, "memory_budget": "1GiB"})],
)
@on_ranks(4)
def test_options_and_stock_idioms(stage, options):
    check(stage, stock_idioms, optimizer=adam, shard_size=2, bucket_mb=TINY_BUCKET_MB, **options)


@pytest.mark.parametrize(("stage", "dtype"), [(1, torch.float16), (3, torch.bfloat16)])
@on_ranks(4)
def test_replicas_stay_equal_bit_for_bit_in_16_bits(stage, dtype):
    mesh, flat = (start(stage, compiler=None, param_dtype=dtype, shard_size=size) for size in (2, None))
    for run in (mesh, flat):
        accumulate_and_clip(run)
    everyones = [None] * 4
    dist.all_gather_object(everyones, mesh.weights())
    assert_same(everyones[0], everyones[3], tolerance=0)
    assert_same(mesh.weights(), flat.weights(), tolerance=torch.finfo(dtype).eps)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(4)
def test_replicas_talk_during_backward_and_not_inside_no_sync(stage):
    run = start(stage, functools.partial(Stack, 6), compiler=None, shard_size=2, bucket_mb=TINY_BUCKET_MB)
    state = prepared_state(run.model, "the test")

    def merges():
        return sum(state.runtime.bucket(index).merges for index in range(len(state.layout.buckets)))

    def note_merges(_module, _args, hidden):
        hidden.register_hook(lambda _: under_way.append(merges()))

    under_way = []
    run.model.blocks[0].register_forward_hook(note_merges)
    train(run, 3)
    before = merges()
    with run.no_sync():
        run.loss(3).backward()
    assert merges() == before
    run.loss(4).backward()
    assert before < under_way[-1] < merges() == before + len(state.layout.buckets)
    run.step()
    report = str(deepcompile.explain(run.model))
    assert "in 2 replicas of 2 shards" in report and "all-reduce between replicas" in report


def resume(folder, stage, shard_size):
    """Loads the step that the last call saved, if any, and checks the next against an unbroken run."""
    unbroken, run = start(0, optimizer=adam, compiler=None), start(stage, Mlp, adam, None, shard_size=shard_size)
    done = deepcompile.load(folder, run.model, run.optimizer) if os.listdir(folder) else 0
    train(unbroken, done + 1)
    run.loss(done).backward()
    run.step()
    assert_same(run.weights(), unbroken.weights())
    deepcompile.save(folder, run.model, run.optimizer, extra=done + 1)


def test_a_checkpoint_goes_from_any_mesh_to_any_other(ranks, tmp_path):
    for stage, shard_size in [(3, 2), (2, None), (1, 2), (3, 1), (0, 2), (3, 4)]:
        ranks.run(resume, tmp_path, stage, shard_size, world=4)


@on_ranks(5)
def test_a_mesh_inside_a_subgroup():
    members = [0, 2, 3, 4]
    dist.new_group([0, 1])  # so its ranks are in different numbers of groups
    group = dist.new_group(members)
    if dist.get_rank() in members:
        check(3, accumulate_and_clip, compiler=None, shard_size=2, process_group=group)
    dist.barrier()
    dist.all_reduce(torch.ones(1, device=device()), group=dist.new_group())


@on_ranks(5)
def test_a_device_mesh_of_one_or_two_dimensions_needs_no_other_rank():
    for members, shards in [([[0, 2], [3, 4]], 2), ([[1], [2]], 1), ([1, 3, 4], 3)]:
        group = dist.new_group(torch.tensor(members).flatten().tolist())
        mesh = dist.DeviceMesh(device().type, members)
        if mesh.get_coordinate() is not None:
            ours, flat = start(3, compiler=None, mesh=mesh), start(3, compiler=None, process_group=group)
            ours.rank = flat.rank
            for run in (ours, flat):
                accumulate_and_clip(run)
            assert_same(ours.weights(), flat.weights())
            assert prepared_state(ours.model, "the test").layout.shards == shards


@on_ranks(5, cpu=True)
def test_a_subgroups_mesh_is_not_split_off_a_world_that_has_a_device():
    """Under NCCL, torch would wait for the whole world in ncclCommSplit."""
    group = dist.new_group([0, 1, 2, 3])
    if dist.get_rank() < 4:
        dist.group.WORLD.bound_device_id = gpu = torch.device("cuda", 0)
        with mock.patch.object(dist.distributed_c10d, "_get_split_source", return_value=None) as splits:
            deepcompile.prepare(Mlp(), None, shard_size=2, process_group=group)
        bound, dist.group.WORLD.bound_device_id = dist.group.WORLD.bound_device_id, None
        assert bound == gpu and not splits.called


@pytest.mark.parametrize("second", ["shard_size", "process_group"])
@on_ranks(4, cpu=True)
def test_a_second_nccl_communicator_that_nothing_orders_names_the_remedy(second):
    collectives_of = Ranks.collectives_of

    def also_as_if_nccl(self, group):
        with mock.patch.object(self, "backend", "nccl"):
            collectives_of(self, group)
        return collectives_of(self, group)

    def said(**variables):
        first, other = dist.new_group(), dist.new_group()
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(launch_order, "_group_names", {}),
            mock.patch.object(Ranks, "collectives_of", also_as_if_nccl),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            for _ in range(2):
                deepcompile.prepare(Mlp(), None, process_group=first)
            assert not caught
            options = {"shard_size": 2, "process_group": first} if second == "shard_size" else {"process_group": other}
            deepcompile.prepare(Mlp(), None, **options)
        return [str(each.message) for each in caught]

    [message] = said()
    assert "Export NCCL_LAUNCH_ORDER_IMPLICIT=1" in message
    assert not said(NCCL_LAUNCH_ORDER_IMPLICIT="1")


def replicas_by_node(hosts="aaaa", **variables):
    """Each argument has one character for each rank."""
    own = {name: values[dist.get_rank()] for name, values in variables.items()}
    with mock.patch.dict(os.environ, own), mock.patch("socket.gethostname", return_value=hosts[dist.get_rank()]):
        return prepared_state(start(2, compiler=None, shard_size="node").model, "the test").layout.replicas


@on_ranks(4)
def test_the_ranks_find_their_nodes():
    assert replicas_by_node() == 1
    assert replicas_by_node("aabb") == replicas_by_node("aabb", NODE_RANK="0000") == 2
    for variable in ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID"):
        assert replicas_by_node(**{variable: "0011"}) == 2
    assert replicas_by_node(LOCAL_WORLD_SIZE="2222") == 2


@on_ranks(4)
def test_nodes_that_are_uneven_or_interleaved_are_refused():
    for hosts, variables in [("aaab", {}), ("aaaa", {"LOCAL_WORLD_SIZE": "3331"})]:
        with pytest.raises(ValueError, match="nodes of one size: rank 0's has 3 ranks, but rank 3's has 1"):
            replicas_by_node(hosts, **variables)
    with pytest.raises(ValueError, match=r"ranks 0 and 2 share a node, but rank 1 .*--distribution=block"):
        replicas_by_node("abab", LOCAL_WORLD_SIZE="2222")


@on_ranks(4)
def test_sizes_that_cannot_work_leave_the_model_alone():
    model = Mlp().to(device())
    for size in (3, 8):
        with pytest.raises(ValueError, match=f"shard_size={size} does not divide the 4 ranks. Use one of 1, 2, 4."):
            deepcompile.prepare(model, None, shard_size=size)
    for size in (0, -2, 2.0, True, "2"):
        with pytest.raises(ValueError, match='shard_size must be a number of ranks, "node" or None'):
            deepcompile.prepare(model, None, shard_size=size)
    with pytest.raises(RuntimeError, match="rank 0 has shard_size=2, but rank 3 has shard_size=4"):
        deepcompile.prepare(model, None, shard_size=4 if dist.get_rank() == 3 else 2)
    deepcompile.prepare(model, None, shard_size=2)


@on_ranks(4)
def test_deepspeeds_keys_for_groups_of_ranks():
    def trained(stage=3, **keys):
        with notices() as said:
            engine = make_engine(stage, zero_optimization=keys)
        micro_step(engine)
        assert_same(weights(engine), flat or weights(engine))
        return prepared_state(engine.module, "the test").layout.shards, " ".join(said), weights(engine)

    flat = None
    _, _, flat = trained()
    assert trained(mics_shard_size=2)[:2] == (2, "")
    for stage, size, shards, notice in [(3, 2, 2, "more memory"), (3, 8, 4, "no effect"), (2, 2, 4, "no effect")]:
        found, said, _ = trained(stage, zero_hpz_partition_size=size)
        assert found == shards and (notice in said or dist.get_rank() > 0)
    with pytest.raises(ValueError, match="shard_size=3 does not divide the 4 ranks"):
        trained(mics_shard_size=3)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(4, cpu=True)
def test_replicas_that_an_edit_has_parted_are_not_saved_and_debug_mode_finds_them(tmp_path, stage):
    def step_with_noise(run):
        run.loss(0).backward()
        run.model.first.bias.grad.add_(torch.full((7,), float(run.rank)))
        run.optimizer.step()

    step_with_noise(run := start(stage, shard_size=2, compiler=None))
    with pytest.raises(RuntimeError, match=r"Nothing was saved.*first\.bias.*differs by rank"):
        deepcompile.save(tmp_path, run.model, run.optimizer)
    with pytest.raises(RuntimeError, match=r"weights differ after step 1.*first\.bias"):
        step_with_noise(start(stage, shard_size=2, compiler=None, debug=True))


@against_eager([3], world=4, model=Towers, compiler=None, bucket_mb=TINY_BUCKET_MB, shard_size=2)
def test_only_one_replica_differs(run):
    train_and_log(run, run.model)


class Wide(Mlp):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, 512)
        self.last = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))


@on_ranks(4, cpu=True)
def test_bytes_that_cross_between_replicas():
    def crossing(shard_size):
        """In a step, from one half of the ranks to the other, in units of the model's size."""
        run = start(3, Wide, compiler=None, shard_size=shard_size)
        steps(run, 3)
        before = connections()
        steps(run, 10)
        received = bytes_by_sender(before, connections())
        shares = [None] * 4
        dist.all_gather_object(shares, sum(size for rank, size in received.items() if rank // 2 != run.rank // 2))
        return sum(shares) / 2 / 10 / sum(param.nbytes for param in run.model.parameters())

    assert crossing(2) == pytest.approx(1, rel=0.1)
    assert crossing(None) > 2.5
