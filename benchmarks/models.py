"""The benchmarks' models. The last functions are for `deepcompile plan benchmarks/models.py:short`."""

import contextlib
import sys
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import transformers_models
from llama import Llama, Shape
from transformers_models import Decoder

SHAPES = {
    "tiny": Shape(width=64, layers=2, heads=2, feed_forward=128, vocabulary=256, context=32),
    "narrow": Shape(width=256, layers=2, heads=4, feed_forward=704, vocabulary=2048, context=64),
    "small": Shape(width=512, layers=6, heads=8, feed_forward=1408, vocabulary=8192, context=256),
    "medium": Shape(width=1024, layers=4, heads=8, feed_forward=2816, vocabulary=32000, context=256),
    "large": Shape(width=2048, layers=8, heads=16, feed_forward=5632, vocabulary=32000, context=2048),
    **transformers_models.SHAPES,
}

Model = Llama | Decoder
Batch = tuple[Tensor, Tensor]


def construct(name: str) -> Model:
    return Decoder(name) if name in transformers_models.SHAPES else Llama(SHAPES[name])


def build(name: str, tokens: int, rank: int) -> tuple[Model, Batch]:
    """The same weights on every rank, and a batch of random tokens that is the rank's own."""
    shape = SHAPES[name]
    torch.manual_seed(0)
    # The 8B model would take 32 GB before it is sharded.
    with torch.device("meta") if name.endswith(("8b", "llama70b", "70b-lora", "moe")) else contextlib.nullcontext():
        model = construct(name)
    torch.manual_seed(1 + rank)
    context = min(tokens, shape.context)
    text = torch.randint(shape.vocabulary, (tokens // context, context + 1))
    return model, (text[:, :-1].contiguous(), text[:, 1:].contiguous())


def count_parameters(name: str) -> int:
    """Of a transformers model, those of our own decoder of its shape, which is close."""
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Llama(SHAPES[name]).parameters())


def matmul_flops(name: str, tokens: int) -> int:
    """Of a forward and backward that recompute nothing, with causal attention."""
    shape = SHAPES[name]
    with torch.device("meta"):
        weights = sum(each.weight.numel() for each in Llama(shape).modules() if isinstance(each, torch.nn.Linear))
    return tokens * (6 * weights + 6 * shape.layers * shape.width * shape.context)


def _by_blocks(name: str, tokens: int, rank: int) -> tuple[Model, Batch]:
    import deepcompile

    model, batch = build(name, tokens, rank)
    return deepcompile.compile_blocks(model), batch


def short(rank: int) -> tuple[Model, Batch]:
    return _by_blocks("8b", 4096, rank)


def full(rank: int) -> tuple[Model, Batch]:
    return _by_blocks("8b", 16384, rank)


def llama_70b(rank: int) -> tuple[Model, Batch]:
    return _by_blocks("llama70b", 2048, rank)


def moe(rank: int) -> tuple[Model, Batch]:
    return _by_blocks("moe", 4096, rank)
