"""Code that goes for a sharded tensor's memory gets the right values, or an error with a remedy."""

import copy
import io
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support import against_eager, assert_same, build, check, device, on_ranks, start, train
from support.models import WIDTH, Mlp, Model
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

NO_MEMORY = r"no memory to save, share or point to.*clone\(\).*gathered"

REFUSED = {
    "data_ptr": lambda t: t.data_ptr(),
    "address of the storage": lambda t: t.untyped_storage().data_ptr(),
    "reading the storage": lambda t: t.untyped_storage()[0],
    "cloning the storage": lambda t: t.untyped_storage().clone(),
    "writing the storage": lambda t: t.untyped_storage().copy_(t.clone().untyped_storage()),
    "filling the storage": lambda t: t.untyped_storage().fill_(0),
    "freeing the storage": lambda t: t.untyped_storage().resize_(0),
    "address of the typed storage": lambda t: t.storage().data_ptr(),
    "__dlpack__": torch.from_dlpack,
    "copy": copy.copy,
    "torch.save": lambda t: torch.save(t, io.BytesIO()),
    "queues and spawn": ForkingPickler.dumps,
    "safetensors": lambda t: safetensors.torch.save({"t": t}),
}

RIGHT = {
    "numpy": lambda t: torch.tensor(np.asarray(t.cpu())),
    "tolist": lambda t: torch.tensor(t.tolist()),
    "as_subclass": lambda t: t.as_subclass(torch.Tensor),
    "Parameter": nn.Parameter,
    "deepcopy": copy.deepcopy,
    "asarray": torch.asarray,
    "size of the storage": lambda t: torch.tensor(t.untyped_storage().nbytes() >= t.nbytes),
    "device of the storage": lambda t: torch.tensor(t.untyped_storage().device == t.device),
    "format": lambda t: torch.tensor(float(f"{t.flatten()[0]:.3f}")),
}


def tensors_of(run):
    """Each kind of tensor that is sharded at this stage."""
    with run.no_sync():
        run.loss(0).backward()
    weight = run.model.first.weight
    grads = [weight.grad, weight.grad.data, weight.grad[2]]
    return grads + [weight.data, weight.detach()[2], run.model.state_dict()["last.bias"]] * (run.stage == 3)


@pytest.mark.parametrize("stage", [0, 1, 3])
@on_ranks()
def test_routes_to_the_memory_raise_and_a_clone_works(stage):
    for tensor in tensors_of(start(stage, compiler=None)):
        for route in REFUSED.values():
            with pytest.raises(RuntimeError, match=NO_MEMORY):
                route(tensor)
            route(tensor.clone().cpu())
        with pytest.raises(RuntimeError, match=r"set_\(\).*clone"):
            torch.empty(0, device=device()).set_(tensor)
        with pytest.raises(RuntimeError, match="different device"):
            torch.empty(0, device=device()).set_(tensor.untyped_storage())


@on_ranks(cpu=True)
def test_routes_through_cpp_raise():
    run = start(3, compiler=None)
    for tensor in tensors_of(run):
        with pytest.raises(RuntimeError, match=NO_MEMORY):
            torch.utils.dlpack.to_dlpack(tensor)
        with pytest.raises(RuntimeError, match=NO_MEMORY):
            tensor.apply_(abs)
        with pytest.raises(RuntimeError, match=f"{NO_MEMORY}|incompatible tensor type"):
            other = torch.empty(0)
            other.data = tensor
            other.sum()
    if hasattr(torch.jit, "script"):  # torch 2.16 has none
        with pytest.raises(RuntimeError, match=NO_MEMORY):
            torch.jit.save(torch.jit.script(run.model.first), io.BytesIO())


@against_eager([1, 3], compiler=None)
def test_routes_that_give_the_values(run):
    for tensor in tensors_of(run):
        run.record("values", {name: route(tensor) for name, route in RIGHT.items()})


@on_ranks(cpu=True)
def test_sharing_memory():
    def loop(run):
        run.loss(0).backward()
        if not run.is_oracle:
            assert not run.model.first.weight.grad.is_shared()
            with pytest.raises(RuntimeError, match=NO_MEMORY):
                run.model.first.weight.grad.share_memory_()
            with pytest.raises(RuntimeError, match=NO_MEMORY):
                nn.Module._apply(run.model.first, torch.Tensor.share_memory_)
        run.step()
        train(run, 1)

    check(2, loop, compiler=None)


def read_back(folder):
    entries = build(Mlp, seed=9).state_dict()
    dcp.load(entries, checkpoint_id=folder)
    return entries


@on_ranks(cpu=True)
def test_distributed_checkpoint(tmp_path):
    run = start(3, compiler=None)
    with run.gathered():
        dcp.save(get_model_state_dict(run.model), checkpoint_id=tmp_path / "first")
    first = run.weights()
    train(run, 1)
    with pytest.raises(dcp.CheckpointException, match=NO_MEMORY):
        dcp.save(run.model.state_dict(), checkpoint_id=tmp_path / "first")
    assert_same(read_back(tmp_path / "first"), first, "what the refused save would have replaced")

    dcp.async_save(run.weights(), checkpoint_id=tmp_path / "second").result()
    assert_same(read_back(tmp_path / "second"), run.weights())

    entries = run.model.state_dict()
    dcp.load(entries, checkpoint_id=tmp_path / "first")
    set_model_state_dict(run.model, entries)
    assert_same(run.weights(), first)


@on_ranks(cpu=True)
def test_async_save_of_sharded_weights(tmp_path):
    run = start(3, compiler=None)
    for entries in [run.model.state_dict(), *({"tensor": each} for each in tensors_of(run))]:
        with pytest.raises(RuntimeError, match=NO_MEMORY):
            dcp.async_save(entries, checkpoint_id=tmp_path).result()
    assert not list(tmp_path.iterdir())


@against_eager([3], compiler=None)
def test_profiling_with_shapes(run):
    """The profiler asks each operand's storage for its address."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as trace:
        train(run, 1)
    run.record("shapes", next(event.input_shapes for event in trace.events() if event.name == "aten::linear"))


class Recurrent(Model):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, 3)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(x)[0].square().mean()


@pytest.mark.gpu
@against_eager([3], model=Recurrent, compiler=None)
def test_cudnn_may_look_at_the_addresses_of_its_weights(run):
    train(run)
