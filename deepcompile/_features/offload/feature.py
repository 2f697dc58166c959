"""Checks the options for offloading, and gives a model the Placement that they ask for."""

from torch.optim import Optimizer

from ..._hooks import Feature
from ..._zero.limits import require
from ..._zero.state import ModelState
from .optimizer_state import Offload


class Offloading(Feature):
    """Puts all that may go there on the host. With "auto", the budget's planner keeps what fits on the device."""

    def __init__(self, optimizer: object, params: object, zero_stage: object) -> None:
        for name, mode in (("offload_optimizer", optimizer), ("offload_params", params)):
            require(name, mode, isinstance(mode, bool) or mode == "auto", 'True, False or "auto"')
        if optimizer and zero_stage == 0:
            raise ValueError("offload_optimizer needs sharded optimizer state. Use zero_stage=1, 2 or 3.")
        if params and zero_stage != 3:
            raise ValueError("offload_params needs sharded weights. Use zero_stage=3.")
        self._optimizer, self._params = bool(optimizer), bool(params)

    def review(self, state: ModelState, optimizers: list[Optimizer]) -> None:
        if not state.prepared and state.config.shards_state:  # zero_stage="auto" may have chosen a lower stage
            placement = state.weights.placement = Offload(state.device)
            buckets, placement.offloads_state = range(len(state.layout.buckets)), self._optimizer
            placement.away = set(buckets if self._optimizer else ())
            placement.hosted = set(buckets if self._params and state.config.shards_weights else ())

    def start(self, state: ModelState) -> None:
        if isinstance(placement := state.weights.placement, Offload):
            for bucket in placement.hosted:
                placement.tell_runtime(state, bucket)
