"""Lets rank 0 hold the model's values, while other ranks hold it on the meta device."""

from torch import Tensor, nn

from ..._zero.ranks.ranks import Ranks
from .initializers import tensors_of

_SET_BY_LOADERS = ("training", "generation_config")


def rank_0_has_values(ranks: Ranks, model: nn.Module) -> bool:
    """Whether rank 0 has no tensor on meta. If it has, all have the same ones there. Collective."""
    empty = [f"{name} on meta" for name, tensor in tensors_of(model).items() if tensor.is_meta]
    if not ranks.maximum([ranks.rank == 0 and bool(empty)], "prepare()")[0]:
        return True
    if difference := ranks.first_difference(empty):
        raise RuntimeError(
            f"the ranks have different tensors on the meta device: {difference}. Either give rank 0 values for all "
            "parameters and buffers, or build the model on meta on every rank."
        )
    return False


def receive_settings(ranks: Ranks, model: nn.Module) -> None:
    """Gives empty models what from_pretrained() has set on rank 0's, beside the weights. Collective."""
    is_empty = any(tensor.is_meta for tensor in tensors_of(model).values())
    if ranks.maximum([is_empty], "prepare()")[0]:
        modules = {path: vars(module) for path, module in model.named_modules()}
        own = {path: {key: each[key] for key in _SET_BY_LOADERS if key in each} for path, each in modules.items()}
        sent = ranks.gather(own if ranks.rank == 0 else {})[0]
        for path in sent.keys() & modules.keys() if is_empty else ():
            modules[path].update(sent[path])


def receive_attributes(ranks: Ranks, model: nn.Module) -> None:
    """Gives rank 0's values to the tensors that a module keeps without registering them. Collective."""
    tensors = {
        (path, key): value
        for path, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, Tensor)
    }
    empty = [place for place, tensor in tensors.items() if tensor.is_meta]
    if not ranks.maximum([bool(empty)], "prepare()")[0]:
        return
    wanted = {place for places in ranks.gather(empty) for place in places}
    real = {place: tensors[place] for place in wanted & tensors.keys() if ranks.rank == 0 and place not in empty}
    sent = ranks.gather({place: (tensor.detach().cpu(), tensor.is_cpu) for place, tensor in real.items()})[0]
    for path, key in sent.keys() & set(empty):
        value, on_host = sent[path, key]
        vars(model.get_submodule(path))[key] = value if on_host else value.to(ranks.device)
