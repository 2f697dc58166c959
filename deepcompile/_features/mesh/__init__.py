"""Beyond one flat group of ranks: replicas of shards, and models that DTensor has split. See docs/meshes.md."""

from torch import nn

from ..._torch.modules import is_split


def refuse_split(model: nn.Module, caller: str) -> None:
    if is_split(model):
        raise ValueError(f"{caller} can't take DTensor parameters. docs/meshes.md says what can.")
