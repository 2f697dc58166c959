"""Blocks compile although transformers captures outputs inside them, and explain() says why others don't."""

import inspect

import pytest
import torch
from support import check, device, on_ranks
from support.pretrained import decoder, experts, padded_batch
from torch import nn
from torch.utils.checkpoint import checkpoint

import deepcompile

QUICK = {"options": {"compiler": "eager"}}


@on_ranks()
def test_an_moes_blocks_compile_under_checkpointing():
    def loop(run):
        run.model.gradient_checkpointing_enable({"use_reentrant": False})
        run.model.set_experts_implementation("batched_mm")  # in fp32, transformers 5.17's default can't be traced
        if not run.is_oracle:
            deepcompile.compile_blocks(run.model, **QUICK)
        for _ in range(2):
            run.mean(lambda rank: run.model(**padded_batch(0, rank)).loss).backward()
            run.step()
        outputs = run.model(**padded_batch(0, run.rank), output_hidden_states=True)
        run.record("captured", dict(enumerate([*outputs.router_logits, *outputs.hidden_states])))
        if not run.is_oracle:
            sections = dict(deepcompile.explain(run.model).sections)
            assert sections["Eager path"].splitlines()[1:] == ["model.embed_tokens.weight"]
            assert "Eager blocks" not in sections

    check(3, loop, experts, compiler=None)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(4, 4), 0


class Printing(Block):
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)

    def inner(self, x):
        print(end="")
        return self.linear(x)


class Counting(Block):
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)

    def inner(self, x):
        self.calls += 1
        return self.linear(x)


class Changing(Block):
    def forward(self, x):
        return self.linear(x) * len(self.text)


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, grad: grad * (2 + 0 * grad.sum().item()))


class Untraceable(Block):
    def forward(self, x):
        return doubled(self.linear(x))


@pytest.mark.parametrize(
    ("block", "cause", "function", "offset"),
    [
        (Printing, "builtin", Printing.inner, 1),
        (Counting, "a checkpoint would repeat its side effects", Counting.forward, 0),
        (Untraceable, "can't be traced", Untraceable.forward, 0),
        (Changing, "recompile limit", Changing.forward, 0),
    ],
)
@on_ranks(world=1)
def test_explain_gives_the_cause_and_its_line(block, cause, function, offset):
    model = nn.Sequential(block(), block()).to(device())
    deepcompile.compile_blocks(deepcompile.prepare(model, None)[0], **QUICK)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=False):
        for step in range(3):
            model[0].text = model[1].text = "x" * step
            model(torch.ones(4, device=device(), requires_grad=True)).sum().backward()
        lines = dict(deepcompile.explain(model).sections)["Eager blocks"].splitlines()
    place = f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"
    assert any(line.startswith("Eager code in 0 and 1 more") and cause in line and place in line for line in lines), (
        lines
    )


@on_ranks(world=1)
def test_explain_names_blocks_that_fill_a_cache():
    model = deepcompile.compile_blocks(deepcompile.prepare(decoder().to(device()), None)[0], **QUICK)
    model(**padded_batch(0, 0), use_cache=True).loss.backward()
    (line,) = dict(deepcompile.explain(model).sections)["Eager blocks"].splitlines()
    assert "model.layers.0 and 1 more: it fills a key-value cache" in line and "modeling_llama.py:" in line
