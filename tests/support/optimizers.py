"""Optimizers that need whole tensors."""

import torch
from torch import nn, optim

from support.models import WIDTH, Model


class Wide(Model):
    """bitsandbytes keeps 8-bit state only from 4,096 elements on."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(WIDTH, 67), nn.Linear(67, 71), nn.Linear(71, 61)

    def forward(self, x):
        return self.last(self.middle(self.first(x).tanh()).tanh()).square().mean()


class Preconditioned(optim.Optimizer):
    """Like Shampoo, it keeps a list with a square factor for each dimension, beside a moment and a count."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state, update = self.state[p], p.grad
                if not state:
                    factors = [torch.eye(size, dtype=p.dtype, device=p.device) for size in p.shape]
                    state.update(count=0, moment=torch.zeros_like(p), factors=factors)
                state["count"] += 1
                for dim, factor in enumerate(state["factors"]):
                    rows = p.grad.movedim(dim, 0).reshape(len(factor), -1)
                    factor.addmm_(rows, rows.T)
                    update = torch.tensordot(update, factor / factor.diagonal().sum(), ([0], [0]))
                p.sub_(state["moment"].lerp_(update, 1 / state["count"]), alpha=group["lr"] * p.numel())

    def largest_factor(self):
        return max(factor.max() for entry in self.state.values() for factor in entry["factors"])


class Several(list):
    """One optimizer or a list, for a loop that takes one."""

    def __init__(self, given):
        super().__init__(given if isinstance(given, list) else [given])
        self.param_groups = [group for each in self for group in each.param_groups]

    def step(self):
        for each in self:
            each.step()

    def zero_grad(self):
        for each in self:
            each.zero_grad()


def muon_and_adamw(model):
    matrices, rest = ([p for p in model.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
    return [optim.Muon(matrices, 0.02), optim.AdamW(rest, 0.01, eps=0.01)]


def eight_bit_adamw(model):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(model.parameters(), 0.01)


def lamb(model):
    import torch_optimizer

    return torch_optimizer.Lamb(model.parameters(), 0.01, eps=0.01, weight_decay=0.1)


OPTIMIZERS = {
    "muon": muon_and_adamw,
    "adafactor": lambda model: optim.Adafactor(model.parameters(), 0.05, weight_decay=0.1),
    "preconditioned": lambda model: Preconditioned(model.parameters()),
    "8-bit": eight_bit_adamw,
    "lamb": lamb,
}
