"""Small engines for the tests of this folder."""

import contextlib
import logging.handlers

import torch.distributed as dist
from support import build, device
from support.models import Mlp

import deepcompile

SGD = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.5}}


def make_engine(stage=2, model=Mlp, seed=0, keywords=None, **keys):
    """`keys` go into the config, and `keywords` to initialize."""
    config = {"train_micro_batch_size_per_gpu": 4, "optimizer": SGD, **keys}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 40, **keys.get("zero_optimization", {})}
    return deepcompile.initialize(model=build(model, seed), config=config, **keywords or {})[0]


def batch(model, index, rank):
    """In the model's dtype, since the engine casts no inputs."""
    dtype = next(model.parameters()).dtype
    return [x.to(device(), dtype if x.is_floating_point() else None) for x in model.batch(index, rank)]


def micro_step(engine, factor=1.0):
    loss = engine(*batch(engine.module, engine.micro_steps, dist.get_rank()))
    engine.backward(loss * factor)
    engine.step()
    return loss.item()


def weights(engine):
    return deepcompile.full_state_dict(engine.module)


@contextlib.contextmanager
def notices():
    """A list that holds, after the block, what this rank logged in it."""
    logger, handler, messages = logging.getLogger("deepcompile"), logging.handlers.BufferingHandler(99), []
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        messages += [record.getMessage() for record in handler.buffer]
