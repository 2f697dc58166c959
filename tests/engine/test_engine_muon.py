"""A config's "Muon" is Muon for hidden matrices and AdamW for the rest."""

import pytest
import torch
from engine.engines import batch, make_engine, weights
from support import assert_same, build, on_ranks
from support.models import Decoder

import deepcompile


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks()
def test_it_matches_torchs_muon_and_adamw(stage):
    params = {"muon_lr": 0.02, "lr": 0.01, "momentum": 0.9, "weight_decay": 0.1, "eps": 0.01}
    engine, plain = make_engine(stage, Decoder, optimizer={"type": "Muon", "params": params}), build(Decoder)
    hidden = [plain.position, plain.qkv.weight, plain.out.weight]
    rest = [plain.embedding.weight, *plain.norm.parameters(), plain.out.bias]
    optimizers = torch.optim.Muon(hidden, 0.02, 0.1, 0.9), torch.optim.AdamW(rest, 0.01, (0.9, 0.95), 0.01, 0.1)
    for step in range(3):
        engine.backward(engine(*batch(engine.module, step, torch.distributed.get_rank())))
        grads = deepcompile.full_grads(engine.module)  # Muon's bf16 would magnify any rounding of them
        for name, param in plain.named_parameters():
            param.grad = grads[name].to(param)
        for each in (engine, *optimizers):
            each.step()
        assert_same(weights(engine), plain.state_dict())
