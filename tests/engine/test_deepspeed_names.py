"""The names that DeepSpeed scripts use beside `initialize`, spelled as they spell them."""

import argparse
import os
from unittest import mock

import pytest
import torch
import torch.distributed
from engine.engines import make_engine, micro_step, weights
from support import assert_same, build, device, on_ranks
from support.models import Mlp

import deepcompile


@pytest.mark.parametrize("added", ["before", "after"])
def test_local_rank_defaults_to_the_launchers(monkeypatch, added):
    def parse(*words):
        parser = argparse.ArgumentParser()
        if added == "after":
            deepcompile.add_config_arguments(parser)
        parser.add_argument("--local_rank", "--local-rank", type=int, default=-1)
        if added == "before":
            deepcompile.add_config_arguments(parser)
        return parser.parse_args(words).local_rank

    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert parse() == -1
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert (parse(), parse("--local_rank=1")) == (3, 1)


@on_ranks()
def test_accelerator_and_comm():
    import deepcompile.comm as dist
    from deepcompile.accelerator import get_accelerator

    from deepcompile import comm

    assert comm is dist and get_accelerator is deepcompile.get_accelerator
    accelerator = get_accelerator()
    assert dist.init_distributed(dist_backend=accelerator.communication_backend_name()) == device()
    accelerator.set_device(device().index or 0)
    assert torch.device(accelerator.current_device_name()) == device()
    assert accelerator.device_name() == device().type
    accelerator.manual_seed_all(5)
    assert accelerator.initial_seed() == 5
    total = torch.tensor(dist.get_rank() + 1).to(accelerator.current_device())
    dist.all_reduce(total, op=dist.ReduceOp.SUM, group=dist.get_world_group())
    accelerator.synchronize(), accelerator.empty_cache(), accelerator.reset_peak_memory_stats()
    assert (total.item(), dist.get_global_rank(None, 1)) == (3, 1)
    assert accelerator.max_memory_cached() == torch.cuda.max_memory_reserved()


def test_the_accelerator_of_a_gpu_machine():
    accelerator = deepcompile.get_accelerator()
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, current_device=lambda: 1):
        assert (accelerator.device_name(), accelerator.device_name(2)) == ("cuda", "cuda:2")
        assert (accelerator.current_device_name(), accelerator.communication_backend_name()) == ("cuda:1", "nccl")
        assert accelerator.set_device is torch.cuda.set_device
        assert accelerator.memory_allocated is torch.cuda.memory_allocated
    with mock.patch.dict(os.environ, LOCAL_RANK="1"):
        assert deepcompile.comm.get_local_rank() == 1


@on_ranks()
def test_the_adam_classes_train_as_the_configs_adam():
    from deepcompile.ops.adam import DeepSpeedCPUAdam, FusedAdam

    from deepcompile._zero.step.fused_adam import is_plain_adam

    for cls, mode, other in ((FusedAdam, "adam_w_mode", DeepSpeedCPUAdam), (DeepSpeedCPUAdam, "adamw_mode", FusedAdam)):
        for decoupled in (True, False):
            params = {"lr": 0.01, "betas": [0, 0.9], "weight_decay": 0.1}
            model = build(Mlp)
            optimizer = cls(model.parameters(), **params, **{mode: decoupled})
            assert is_plain_adam(optimizer) and isinstance(optimizer, cls) and not isinstance(optimizer, other)
            engine = deepcompile.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 8})[0]
            reference = make_engine(optimizer={"type": "Adam", "params": {**params, "adam_w_mode": decoupled}})
            for _ in range(2):
                micro_step(engine), micro_step(reference)
            assert_same(weights(engine), weights(reference))
        assert cls(Mlp().parameters()).defaults["weight_decay"] == 0
        assert not isinstance(None, cls)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_gathered_parameters(stage):
    gather, rank = deepcompile.zero.GatheredParameters, torch.distributed.get_rank()
    engine = make_engine(stage, bf16={"enabled": True})
    micro_step(engine)
    model, expected = engine.module, weights(engine)
    with gather(model.first.weight, modifier_rank=0):
        if rank == 0:
            model.first.weight.data.fill_(2)
    with gather(model.last.parameters(), modifier_rank=1):
        model.last.bias.data.fill_(rank + 2)
    expected["first.weight"].fill_(2), expected["last.bias"].fill_(3)
    with gather([model.last.bias, None]):
        if rank == 1:
            assert model.last.bias.tolist() == [3] * 5
        if stage == 3:
            model.last.bias.data.zero_()  # dropped, since there is no modifier_rank
    if rank == 0:  # neither of these communicates
        with gather(model.parameters(), modifier_rank=0, enabled=False), gather(Mlp().parameters()):
            pass
    assert_same(weights(engine), expected, tolerance=0)
    with pytest.raises(ValueError, match="one of the 2 ranks"), gather(model.last.bias, modifier_rank=2):
        pass
    with pytest.raises(TypeError, match="a list"):
        gather(set(model.parameters()), modifier_rank=0)


def test_what_is_not_served_says_so():
    for owner, name, message in (
        (deepcompile.zero, "Init", "Build the model without it"),
        (deepcompile.get_accelerator(), "create_op_builder", "Use torch.cuda"),
    ):
        with pytest.raises(AttributeError, match=message):
            getattr(owner, name)
    adam = deepcompile.ops.adam.FusedAdam
    with pytest.raises(ValueError, match="Remove bias_correction"):
        adam(Mlp().parameters(), bias_correction=False)
    with pytest.raises(ValueError, match=r"AdamW\(amsgrad=True\)"):
        adam(Mlp().parameters(), amsgrad=True)
    with pytest.raises(TypeError, match=r"Derive Mine from torch\.optim\.AdamW"):
        type("Mine", (adam,), {})
