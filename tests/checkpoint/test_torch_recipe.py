"""torch.distributed.checkpoint's own recipe works on a prepared model, so a run moves from FSDP2 and back."""

import copy
import io
from functools import partial
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoint_models import Mixed, adam, make, train
from support import assert_same, device, on_ranks
from support.models import Mlp, Stack
from test_checkpoint_owners import Signed
from test_checkpoint_safetensors import PeakBytes
from torch.distributed.checkpoint import state_dict as recipe
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import deepcompile

BF16 = {"param_dtype": torch.bfloat16}


def used():
    """Torch wants saved state for each trainable parameter, so all of this model's get a gradient."""
    model = Mixed()
    model.unused.requires_grad = model.empty.requires_grad = False
    return model


def state_of(run, **options):
    weights, state = recipe.get_state_dict(*run, options=recipe.StateDictOptions(**options))
    return {"model": weights, "optim": state}


def put(run, state, **options):
    options = recipe.StateDictOptions(**options)
    recipe.set_optimizer_state_dict(*run, state["optim"], options=options)
    recipe.set_model_state_dict(run[0], state["model"], options=options)


def resume(run, folder):
    dcp.load(state := state_of(run), checkpoint_id=folder)
    recipe.set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optim"])


def assert_same_weights(first, second):
    assert_same(deepcompile.full_state_dict(first[0]), deepcompile.full_state_dict(second[0]), tolerance=0)


def assert_go_on_alike(first, second):
    assert_same_weights(first, second)
    assert train(*first, range(2, 4)) == train(*second, range(2, 4))
    assert_same_weights(first, second)


def resumes(folder, stage, options):
    first, second = (make(stage, seed, used, **options) for seed in (0, 1))
    train(*first, range(2))
    first[0].conv.bias.data[0] = 0.25  # an edit wins over its master
    dcp.save(state_of(first), checkpoint_id=folder)
    resume(second, folder)
    assert_go_on_alike(first, second)


@pytest.mark.parametrize(
    ("world", "stage", "options"),
    [
        (2, 0, BF16),
        (2, 1, {"optimizer": partial(adam, cls=torch.optim.NAdam)}),
        (2, 2, {"offload_optimizer": True, **BF16}),
        (2, 3, {"offload_optimizer": True, **BF16}),
        (2, 3, {"optimizer": Signed, "elementwise": True, **BF16}),
        (4, 3, {"shard_size": 2, **BF16}),
    ],
)
def test_resume_is_bit_for_bit(cpu_ranks, tmp_path, world, stage, options):
    cpu_ranks.run(resumes, tmp_path, stage, options, world=world)


def leg(folder, number, stage):
    """Takes two steps from the last leg's checkpoint. Without a stage, it runs under FSDP2."""
    from torch.distributed.fsdp import fully_shard

    def build():
        model = Stack().to(device())
        mesh = dist.init_device_mesh(device().type, (dist.get_world_size(),)) if stage is None else None
        for module in [*model.blocks, model] if stage is None else ():
            fully_shard(module, mesh=mesh)
        return model

    run = make(stage, number, build, adam)
    if number:
        resume(run, folder / str(number - 1))
    train(*run, range(2 * number, 2 * number + 2), same_data=True)
    dcp.save(state_of(run), checkpoint_id=folder / str(number))
    unbroken = make(None, 0, Stack, adam)
    train(*unbroken, range(2 * number + 2), same_data=True)
    ours, expected = state_of(run, full_state_dict=True), state_of(unbroken)
    assert_same(ours["model"], expected["model"])
    for name, entry in expected["optim"]["state"].items():
        for key, value in entry.items():
            assert_same(ours["optim"]["state"][name][key], value, f"{name} {key}")


def test_from_fsdp2_on_two_ranks_to_three_here_and_back(ranks, tmp_path):
    for number, (world, stage) in enumerate([(2, None), (3, 3), (3, 2), (2, None)]):
        ranks.run(leg, tmp_path, number, stage, world=world)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_async_save_holds_the_masters_at_the_call(tmp_path, stage):
    run, group = make(stage, 0, used, **BF16), dist.new_group(backend="gloo")
    train(*run, range(1))
    # With a writer, torch takes another stager.
    for name, writer in (("default", None), ("blocking", dcp.FileSystemWriter(tmp_path / "blocking"))):
        expected = copy.deepcopy(state_of(run, full_state_dict=True))
        with mock.patch("concurrent.futures.ThreadPoolExecutor.submit") as submit:
            dcp.async_save(state_of(run), checkpoint_id=tmp_path / name, storage_writer=writer, process_group=group)
        train(*run, range(1))
        submit.call_args.args[0](**submit.call_args.kwargs)  # the thread's work, after a later step
        dcp_to_torch_save(tmp_path / name, file := tmp_path / f"{dist.get_rank()}.pt")
        stored = torch.load(file)
        assert_same(stored["model"], expected["model"], tolerance=0)
        torch.testing.assert_close(
            stored["optim"]["state"], expected["optim"]["state"], rtol=0, atol=0, check_device=False
        )


@on_ranks(cpu=True)
def test_staged_copies_can_go_to_the_process_of_an_async_save(tmp_path):
    first, second = (make(3, seed, used, **BF16) for seed in (0, 1))
    train(*first, range(2))
    staged = DefaultStager(StagingOptions(False, True, False, False)).stage(state_of(first))
    dcp.save(ForkingPickler.loads(ForkingPickler.dumps(staged)), checkpoint_id=tmp_path)
    resume(second, tmp_path)
    assert_go_on_alike(first, second)


@pytest.mark.parametrize(("stage", "options"), [(2, {}), (3, {"memory_budget": "1GiB"})])
@on_ranks(cpu=True)
def test_a_load_goes_straight_into_a_run_that_has_moved_on(tmp_path, stage, options):
    """Under the budget, gathered weights stay resident."""
    first, second = (make(stage, seed, used, **BF16, **options) for seed in (0, 1))
    kept = recipe.get_model_state_dict(first[0])  # it follows the training
    train(*first, range(2))
    train(*second, range(3))
    second[0](*second[0].batch(0, 0))
    dcp.save({"model": kept, "optimizer": first[1]}, checkpoint_id=tmp_path)
    moment = second[1].state[second[0].first.weight]["exp_avg"]
    dcp.load({"model": recipe.get_model_state_dict(second[0]), "optimizer": second[1]}, checkpoint_id=tmp_path)
    assert second[1].state[second[0].first.weight]["exp_avg"] is moment
    assert_go_on_alike(first, second)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(cpu=True)
def test_options_and_copies(stage):
    first = make(stage, 0, used, **BF16)
    train(*first, range(2))
    for taking, putting in (
        ({"full_state_dict": True, "cpu_offload": True}, {"full_state_dict": True, "broadcast_from_rank0": True}),
        ({"flatten_optimizer_state_dict": True}, {}),
    ):
        second = make(stage, 1, used, **BF16)
        put(second, copy.deepcopy(state_of(first, **taking)), **putting)
        assert_go_on_alike(first, second)


@on_ranks(cpu=True)
def test_no_rank_holds_the_whole(tmp_path):
    def wide():
        return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))

    run = make(3, 0, wide, lambda model: torch.optim.SGD(model.parameters()), bucket_mb=0.02, **BF16)
    with PeakBytes() as memory, mock.patch.object(run[1]._deepcompile.state.ranks, "meet") as meet:
        dcp.save(state := state_of(run), checkpoint_id=tmp_path)
        put(run, state)
    assert 0 < memory.peak < sum(param.nbytes for param in run[0].parameters()) and not meet.called


@on_ranks(cpu=True)
def test_what_would_keep_only_a_part_is_refused(tmp_path):
    run = make(2, 0, used, **BF16)
    state = state_of(run)
    for tensor in (state["model"]["first.weight"], state["optim"]["state"]["first.weight"]["exp_avg"]):
        for route in (partial(torch.save, f=io.BytesIO()), lambda t: safetensors.torch.save({"t": t}), torch.sum):
            with pytest.raises(RuntimeError, match=r"only this rank's part.*full_state_dict=True"):
                route(tensor)
    torch.save(state_of(run, full_state_dict=True), io.BytesIO())
    for options in ({"no_dist": True}, {"use_collectives": False}):
        with pytest.raises((dcp.CheckpointException, RuntimeError), match="all of them must save it together"):
            dcp.save(state, checkpoint_id=tmp_path, **options)
    with pytest.raises(dcp.CheckpointException, match="safetensors writers keep only one"):
        dcp.save(state["model"], storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True))
    assert not list(tmp_path.iterdir())
    with pytest.raises(RuntimeError, match="sharded in another way"):
        put(make(2, 0, used, bucket_mb=1, **BF16), state)


@on_ranks(cpu=True)
def test_an_optimizer_with_owners_is_refused_by_name(tmp_path):
    def start(stage, seed):
        return make(stage, seed, Mlp, lambda model: torch.optim.Adafactor(model.parameters()))

    run = start(2, 0)
    for _ in range(2):  # without state, and with it
        with pytest.raises(RuntimeError, match=r"Adafactor updates whole tensors.*deepcompile\.save.*zero_stage=0"):
            state_of(run)
        assert run[1].param_groups[0]["lr"] == 0.01
        train(*run, range(1))
    first, second = start(0, 0), start(0, 1)
    train(*first, range(2))
    dcp.save(state_of(first), checkpoint_id=tmp_path)
    resume(second, tmp_path)
    assert_go_on_alike(first, second)
