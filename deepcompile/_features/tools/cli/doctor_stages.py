"""The doctor's comparison of every stage with eager, by a few steps of a small model on a job's real ranks."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...._interface import compile_blocks, prepare
from ...._zero.loop import clip_grad_norm_, no_sync
from ...._zero.ranks.ranks import Ranks
from ...._zero.state_dict import full_state_dict
from .check import relative_errors

STAGES = 0, 1, 2, 3, "auto"
STEPS, MICRO_BATCHES = 5, 2  # a plan has settled by the fourth step
MAX_NORM = 0.01  # low enough to clip at every step
TOLERANCE = 1e-4
_WIDTH, _VOCABULARY, _TOKENS = 51, 101, 16  # odd sizes, so that shards need padding
_BUCKET_MB = 0.05  # about a block


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 127), nn.Linear(127, _WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.down(nn.functional.gelu(self.up(self.norm(hidden))))


def stage_rows(ranks: Ranks) -> Iterator[tuple[str, str, str]]:
    """A row for each stage, with the worst error that any rank has seen. Collective."""
    torch.set_float32_matmul_precision("highest")  # some containers make TF32 the default
    tokens = torch.randint(
        _VOCABULARY, (STEPS, MICRO_BATCHES, ranks.size, _TOKENS), generator=torch.Generator().manual_seed(0)
    )
    expected = _eager(tokens.flatten(2))
    for stage in STAGES:
        errors = relative_errors(_with_zero(stage, tokens[:, :, ranks.rank].to(ranks.device)), expected)
        worst = ranks.gather(max((error, name) for name, error in errors.items()))
        error, name = max(worst)
        if error <= TOLERANCE:
            yield f"stage {stage}", "ok", f"within {error:.1e} of eager"
        else:
            where = f"on rank {worst.index((error, name))}, {name}"
            yield f"stage {stage}", "MISMATCH", f"{where} differs from eager's by {error:.1e}, more than {TOLERANCE:g}."


def _eager(tokens: Tensor) -> dict[str, Tensor]:
    """On this rank's CPU, with all ranks' data. It sends nothing, so a faulty link or GPU can't spoil both sides."""
    model, optimizer = _build(tokens.device)
    clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()))
    return _train(model, optimizer, tokens, clip, contextlib.nullcontext, model.state_dict)


def _with_zero(stage: Any, tokens: Tensor) -> dict[str, Tensor]:
    torch.compiler.reset()
    model, optimizer = _build(tokens.device)
    prepare(model, optimizer, zero_stage=stage, bucket_mb=None if stage == "auto" else _BUCKET_MB)
    compile_blocks(model, options={"compiler": "inductor" if tokens.is_cuda else "eager"})
    clip, weights = partial(clip_grad_norm_, model), partial(full_state_dict, model)
    return _train(model, optimizer, tokens, clip, partial(no_sync, model), weights)


def _build(device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    blocks = nn.Sequential(*(_Block() for _ in range(3)))
    parts = {"embedding": nn.Embedding(_VOCABULARY, _WIDTH), "blocks": blocks, "head": nn.Linear(_WIDTH, _VOCABULARY)}
    model = nn.Sequential(OrderedDict(parts)).to(device)
    # With the usual eps, AdamW would turn a gradient's rounding noise into a full step.
    return model, torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3)


def _train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    tokens: Tensor,
    clip: Callable[[float], Tensor],
    accumulating: Callable[[], contextlib.AbstractContextManager[Any]],
    weights: Callable[[], dict[str, Tensor]],
) -> dict[str, Tensor]:
    """Gives the gradients' norms, and how far each parameter has moved."""
    start, norms = {name: value.clone() for name, value in weights().items()}, []
    for micro_batches in tokens:
        for number, batch in enumerate(micro_batches, start=1):
            with accumulating() if number < MICRO_BATCHES else contextlib.nullcontext():
                (nn.functional.cross_entropy(model(batch), batch) / MICRO_BATCHES).backward()
        norms.append(clip(MAX_NORM).clone())
        optimizer.step()
        optimizer.zero_grad()
    moves = {f"the update of {name}": value - start[name] for name, value in weights().items()}
    return moves | {"the gradients' norm": torch.stack(norms).cpu()}
