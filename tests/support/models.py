"""Tiny models. Each returns its loss, and `batch(step, rank)` gives the arguments of its forward."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 6


def randn(step, rank, *shape):
    """Data that differs by step and rank, and is the same in every process."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1 + 100 * step + rank))


def tokens(step, rank, vocabulary, *shape):
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(1 + 100 * step + rank))


class Model(nn.Module):
    def batch(self, step, rank):
        return (randn(step, rank, 4, WIDTH),)


class Mlp(Model):
    """Its sizes don't divide by two or three ranks."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, 7)
        self.last = nn.Linear(7, 5)

    def forward(self, x):
        return self.last(self.first(x).tanh()).square().mean()


class Ragged(Mlp):
    def batch(self, step, rank):
        return (randn(step, rank, 2 + step + rank, WIDTH),)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Stack(Model):
    def __init__(self, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


class Heads(Model):
    """Each rank uses another head, and the next step shifts them by one. Nobody uses the last."""

    def __init__(self):
        super().__init__()
        self.trunk = Block()
        self.heads = nn.ModuleDict({name: nn.Linear(WIDTH, 3) for name in "abcd"})

    def batch(self, step, rank):
        return randn(step, rank, 4, WIDTH), "abc"[(step + rank) % 3]

    def forward(self, x, head):
        return self.heads[head](self.trunk(x)).square().mean()


class Decoder(nn.Module):
    """One attention block between an embedding and a head that is tied to it."""

    def __init__(self, vocabulary=11, width=8, length=5):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.position = nn.Parameter(torch.randn(length, width) / 10)
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.embedding.weight = self.head.weight

    def batch(self, step, rank):
        text = tokens(step, rank, self.embedding.num_embeddings, 2, len(self.position) + 1)
        return text[:, :-1].clone(), text[:, 1:].clone()

    def forward(self, text, targets):
        h = self.embedding(text) + self.position
        q, k, v = self.qkv(self.norm(h)).unsqueeze(1).chunk(3, dim=-1)
        h = h + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).squeeze(1))
        return F.cross_entropy(self.head(h).float().flatten(0, 1), targets.flatten())


class Routed(Stack):
    """Ranks run the same layers in other orders, and other numbers of them."""

    def batch(self, step, rank):
        return randn(step, rank, 4, WIDTH), [(0, 1, 2), (2, 1, 0), (1,), (0, 0, 2)][(step // 2 + rank) % 4]

    def forward(self, x, route):
        for index in route:
            x = self.blocks[index](x)
        return x.square().mean()
