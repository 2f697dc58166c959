"""Functions for `deepcompile plan` and `deepcompile check`."""

import gc
import signal

import torch
import torch.nn.functional as F
from torch import nn

import deepcompile

WIDTH = 256


class Layers(nn.Module):
    def __init__(self, broken=False):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(5))
        self.broken = broken

    def forward(self, x):
        for block in self.blocks:
            x = self.layer(block, x)
        return x.float().square().mean()

    def layer(self, block, x):
        x = block(x).tanh()
        if self.broken:
            torch._dynamo.graph_break()
        return x


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 3 * 64)

    def forward(self, x):
        q, k, v = self.qkv(x).unsqueeze(1).chunk(3, dim=-1)
        return {"loss": F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True).sum()}


class GroupedAttention(nn.Module):
    """Four heads of queries share one of keys and one of values."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 6 * 16), nn.Linear(64, 64)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (6, 16)).transpose(1, 2).split([4, 1, 1], dim=1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2)).sin()


class Noisy(nn.Module):
    """Has dropout, buffers, an unused parameter, and a bias whose gradient is zero on paper."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Dropout(0.5), nn.Linear(7, 3))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.body(x).square().mean()


class WrongWhenCompiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.right, self.wrong = nn.Linear(6, 3), nn.Linear(6, 3, bias=False)

    def forward(self, x):
        factor = 1.5 if torch.compiler.is_compiling() else 1
        return self.right(x).square().mean() + factor * self.wrong(x).square().mean()


def layers(rank):
    print("a line that must stay out of the JSON")
    return Layers(), (torch.randn(64, WIDTH),)


def broken_layers(rank):
    return Layers(broken=True), (torch.randn(64, WIDTH),)


def normed_layers(rank):
    model = Layers()
    model.blocks[-1] = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))
    return model, (torch.randn(64, WIDTH),)


def huge(rank):
    return nn.Sequential(nn.Linear(2**20, 2**20), nn.Linear(2**20, 1)), (torch.randn(1, 2**20),)


def long_attention(rank):
    return Attention(), (torch.randn(1, 2**14, 64),)


def grouped_attention(rank):
    layers = nn.Sequential(*(GroupedAttention() for _ in range(4)), nn.AdaptiveAvgPool2d(1))
    return layers, (torch.randn(1, 1024, 64),)


def noisy(rank):
    return Noisy(), (torch.randn(8, 6),)


def wrong_with_one_batch(rank):
    return WrongWhenCompiled(), (torch.arange(24.0).view(4, 6) / 24,)


def dies_on_rank_1(rank):
    return signal.raise_signal(signal.SIGKILL) if rank == 1 else noisy(rank)


def raises_on_rank_1(rank):
    return raises(rank) if rank == 1 else noisy(rank)


def no_batch(rank):
    return Noisy()


def bare_tensor(rank):
    return Noisy(), torch.randn(8, 6)


def no_scalar(rank):
    return nn.Linear(6, 3), (torch.randn(8, 6),)


def wrong_shape(rank):
    return Noisy(), (torch.randn(8, 5),)


def frozen(rank):
    return Noisy().requires_grad_(False), (torch.randn(8, 6),)


def raises(rank):
    raise KeyError("no such\ndata set")


def takes_nothing():
    return noisy(0)


def with_keywords(rank):
    from transformers import BatchEncoding, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = torch.randint(16, (2, 5))
    return LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes)), BatchEncoding({"input_ids": text, "labels": text})


def long_text(rank, **keywords):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, text = LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes)), torch.zeros(1, 2**14, dtype=torch.long)
    return deepcompile.compile_blocks(model), {"input_ids": text, "labels": text, **keywords}


def long_text_without_a_cache(rank):
    """transformers then reads the positions, to find packed sequences."""
    return long_text(rank, use_cache=False)


def long_text_that_collects_garbage(rank):
    def collect(*_):
        gc.collect()

    model, batch = long_text(rank)
    model.lm_head.register_forward_pre_hook(collect)
    return model, batch


def layers_with_muon(rank):
    model, args = layers(rank)
    return model, args, torch.optim.Muon(model.parameters())
