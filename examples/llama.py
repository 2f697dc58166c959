"""A Llama-style decoder: RMSNorm, rotary positions, SwiGLU, SDPA and an untied head. Plain PyTorch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    heads: int
    feed_forward: int
    vocabulary: int
    context: int
    key_value_heads: int | None = None


def rotary_table(shape: Shape) -> Tensor:
    """The cosine and sine of each position's angles, as (2, context, 1, half a head)."""
    head_width = shape.width // shape.heads
    frequencies = 10000.0 ** -(torch.arange(0, head_width, 2) / head_width)
    angles = torch.arange(shape.context)[:, None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary[0], rotary[1]
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_width = shape.width // shape.heads
        key_value_width = self.head_width * (shape.key_value_heads or shape.heads)
        self.grouped = key_value_width != shape.width
        self.query = nn.Linear(shape.width, shape.width, bias=False)
        self.key = nn.Linear(shape.width, key_value_width, bias=False)
        self.value = nn.Linear(shape.width, key_value_width, bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        by_head = (*x.shape[:2], -1, self.head_width)
        query = rotate(self.query(x).view(by_head), rotary).transpose(1, 2)
        key = rotate(self.key(x).view(by_head), rotary).transpose(1, 2)
        value = self.value(x).view(by_head).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=self.grouped)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.attention = Attention(shape)
        self.feed_forward_norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.gate = nn.Linear(shape.width, shape.feed_forward, bias=False)
        self.up = nn.Linear(shape.width, shape.feed_forward, bias=False)
        self.down = nn.Linear(shape.feed_forward, shape.width, bias=False)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotary)
        normed = self.feed_forward_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Head(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.out = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, x: Tensor, targets: Tensor | None) -> Tensor:
        logits = self.out(self.norm(x)).float()
        return logits if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Llama(nn.Module):
    rotary: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.head = Head(shape)
        self.register_buffer("rotary", rotary_table(shape), persistent=False)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The mean loss or, without targets, the logits."""
        x = self.embedding(tokens)
        rotary = self.rotary[:, : tokens.shape[1]]
        for block in self.blocks:
            x = block(x, rotary)
        return self.head(x, targets)
