"""The keywords of prepare() that the budget acts on, checked."""

from dataclasses import dataclass
from typing import Literal

from ..._zero.limits import require
from .sizes import parse_size


@dataclass(frozen=True)
class BudgetOptions:
    memory_budget: int | str | None = None
    offload_optimizer: bool | Literal["auto"] = False
    recompute: Literal[False, "auto"] = False
    keeps_local: bool = False  # whole gradients may outlive a backward, which a stage of 2 or 3 by itself rules out
    offload_params: bool | Literal["auto"] = False
    offload_activations: Literal[False, "auto"] = False

    def __post_init__(self) -> None:
        for name, mode in (("recompute", self.recompute), ("offload_activations", self.offload_activations)):
            require(name, mode, mode is False or mode == "auto", 'False or "auto"')
        if self.memory_budget not in (None, "auto"):
            parse_size(self.memory_budget)
