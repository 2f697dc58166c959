"""Swaps a model's tensors under their Python objects, and back if prepare() fails."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn


class Swapper:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._replaced: list[tuple[Tensor, Tensor]] = []

    def make_replaceable(self) -> None:
        # Hooks such as weight_norm's leave a result behind that keeps its parameters in use.
        for attributes in map(vars, self.model.modules()):
            attributes |= {
                key: value.detach() for key, value in attributes.items() if isinstance(value, Tensor) and value.grad_fn
            }
        for name, param in self.model.named_parameters():
            if weakref.getweakrefs(param):
                raise RuntimeError(
                    f"{name} is referred to by compiled code, so stage 3 can't shard it. Call prepare() before the "
                    "model's first compiled run."
                )

    def replace(self, tensor: Tensor, value: Tensor) -> None:
        """Puts a value under the tensor's Python object, which keeps its ties, attributes and place in optimizers."""
        if isinstance(tensor, nn.Parameter):
            value = nn.Parameter(value, tensor.requires_grad)
        vars(value).update(vars(tensor) | vars(value))
        hooks = {key: getattr(tensor, key) for key in ("_backward_hooks", "_post_accumulate_grad_hooks")}
        try:
            torch.utils.swap_tensors(tensor, value)
        except RuntimeError as error:
            raise RuntimeError(
                "a parameter is still in use, probably by an earlier forward's output or by DDP around the model. "
                "Delete that before prepare()."
            ) from error
        for key, registered in hooks.items():
            if registered is not None:
                setattr(tensor, key, registered)
        self._replaced.append((tensor, value))

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        # An RNN's weak references to its weights would forbid the swap.
        rnns = [vars(module) for module in self.model.modules() if isinstance(module, nn.RNNBase)]
        for rnn in rnns:
            rnn["_flat_weight_refs"] = []
        try:
            yield
        except Exception:
            for tensor, original in reversed(self._replaced):
                with contextlib.suppress(RuntimeError):  # the traceback may hold a view of it
                    torch.utils.swap_tensors(tensor, original)
            raise
        finally:
            self._replaced.clear()
            for rnn in rnns:
                rnn["_flat_weight_refs"] = [None if w is None else weakref.ref(w) for w in rnn["_flat_weights"]]
