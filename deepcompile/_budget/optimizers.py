"""What optimizers add to a memory model, given what the probe has found."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor
from torch.optim import Optimizer

from .._layout.memory import MemoryModel
from .._layout.owners import Owners
from .._optim.fused_adam import is_plain_adam
from .._optim.probe import Needs


def with_optimizers(
    model: MemoryModel, params: Sequence[Tensor], needs: dict[Optimizer, Needs], later: bool = False
) -> tuple[MemoryModel, dict[Optimizer, Owners]]:
    """Also chooses the owners of those that get whole tensors. `params` are by slot; `later` is after the layout."""
    owners = {}
    for optimizer, need in needs.items():
        if need.whole:
            held = {id(param) for group in optimizer.param_groups for param in group["params"]}
            slots = [slot for slot, param in enumerate(params) if id(param) in held and param.requires_grad]
            owners[optimizer] = Owners(model.layout, slots, need.state_size, need.at_once)
    sizes = [0 if need.whole else math.ceil(need.state_size) for need in needs.values()]
    if later:
        model = replace(model, later_state_size=max([model.later_state_size, *sizes]))
    else:
        model = replace(model, state_sizes=sizes)
    one_pass = model.one_pass_step and all(is_plain_adam(each) for each in needs if each not in owners)
    return replace(model, one_pass_step=one_pass, owners=(*model.owners, *owners.values())), owners
