"""Runs one loop twice, plainly and with its function captured, and compares what it recorded."""

import re
import warnings

import torch
from support import TINY_BUCKET_MB, assert_same_records, device, sgd, start
from support.models import Stack
from support.tape import replaying

import deepcompile
from deepcompile._zero import kernels


def has_adam():
    """Adam replays only where its Triton kernel runs."""
    return kernels.available(device())


def adam_or_sgd(model):
    if not has_adam():
        return sgd(model)
    matrices, rest = ([p for p in model.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": rest, "weight_decay": 0.0}], 0.01, eps=0.01)


def whole_step(run):
    def step(*batch):
        loss = run.forward(*batch)
        loss.backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
        return loss.detach()

    return step


def calls(run, step, count=8, first=0):
    for number in range(first, first + count):
        run.record("result", step(*run.batch(number, run.rank)))
    run.record("weight", run.weights())


def reasons(model):
    return dict(deepcompile.explain(model).sections)["Replays"]


def replays(model):
    return int(re.search(r"replays: (\d+)", reasons(model))[1])


def check_captured(stage, loop, model=Stack, optimizer=adam_or_sgd, warns=None, tolerance=1e-6, **options):
    """`loop(run, capture)` gets the identity first. Returns the captured run, which must warn just as `warns` says."""
    runs = []
    with replaying(), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "a captured function")
        for capture in (lambda function: function, deepcompile.capture):
            runs.append(start(stage, model, optimizer, **{"bucket_mb": TINY_BUCKET_MB} | options))
            loop(runs[-1], capture)
    said = [str(each.message) for each in caught if "a captured function" in str(each.message)]
    assert (len(said) == 1 and re.search(warns, said[0])) if warns else not said, said
    assert_same_records(runs[1], runs[0], tolerance)
    return runs[1]
