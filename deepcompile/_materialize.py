"""Gives a model built on the meta device its values, and swaps tensors under their Python objects."""

import contextlib
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from ._distributed import Ranks
from ._state import ModelState


class Materializer:
    """At stage 3 the initialisers run on sharded parameters, so one at a time is whole.

    Every rank draws from rank 0's random stream, and so computes the same values.
    """

    def __init__(
        self, model: nn.Module, init_fn: Callable[[nn.Module], None] | None, ranks: Ranks, device: torch.device
    ) -> None:
        self.model, self.init_fn, self.ranks, self.device = model, init_fn, ranks, device
        self.params = dict(model.named_parameters())
        self.empty = {name for name, tensor in self._tensors(model).items() if tensor.is_meta}
        self.initializers = list(self._initializers(model, None))
        self._replaced: list[tuple[Tensor, Tensor]] = []

    @staticmethod
    def _tensors(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
        return dict(module.named_parameters(recurse=recurse)) | dict(module.named_buffers(recurse=recurse))

    def _initializers(
        self, module: nn.Module, inherited: Callable[[nn.Module], None] | None
    ) -> Iterator[Callable[[], object]]:
        """Children first, as in Module.apply()."""
        if not any(tensor.is_meta for tensor in self._tensors(module).values()):
            return
        apply = self.init_fn or getattr(module, "_init_weights", inherited)  # the second is transformers'
        for child in module.children():
            yield from self._initializers(child, apply)
        if apply:
            yield lambda: apply(module)
        elif reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
            yield reset

    @staticmethod
    def poison(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() or tensor.is_complex():
            return tensor.fill_(torch.nan)
        if tensor.dtype == torch.bool:
            return tensor.view(torch.uint8).fill_(0xA5).view(torch.bool)
        return tensor.fill_(torch.iinfo(tensor.dtype).max - 5)

    @classmethod
    def _is_poisoned(cls, tensor: Tensor) -> bool:
        if tensor.is_floating_point() or tensor.is_complex():
            return bool(tensor.isnan().any())
        poison = cls.poison(torch.empty_like(tensor))
        return tensor.numel() > 0 and torch.equal(
            tensor.flatten().view(torch.uint8), poison.flatten().view(torch.uint8)
        )

    def make_replaceable(self) -> None:
        # Hooks such as weight_norm's leave a result behind that keeps its parameters in use.
        for attributes in map(vars, self.model.modules()):
            attributes |= {
                key: value.detach() for key, value in attributes.items() if isinstance(value, Tensor) and value.grad_fn
            }
        for name, param in self.params.items():
            if weakref.getweakrefs(param):
                raise RuntimeError(
                    f"{name} is referred to by compiled code, so stage 3 can't shard it. Call prepare() before the "
                    "model's first compiled run."
                )

    def replace(self, tensor: Tensor, value: Tensor) -> None:
        """Keeps the Python object, and so its ties, its attributes and its place in the optimizer."""
        if isinstance(tensor, nn.Parameter):
            value = nn.Parameter(value, tensor.requires_grad)
        vars(value).update(vars(tensor) | vars(value))
        hooks = {key: getattr(tensor, key) for key in ("_backward_hooks", "_post_accumulate_grad_hooks")}
        try:
            torch.utils.swap_tensors(tensor, value)
        except RuntimeError as error:
            raise RuntimeError(
                "a parameter is still in use, probably by an earlier forward's output. Delete that before prepare()."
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

    def allocate_params(self) -> None:
        self._allocate(list(self.params.values()))

    def _allocate(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.is_meta:
                self.replace(tensor, self.poison(torch.empty_like(tensor, device=self.device)))

    def initialize(self, sharded: ModelState | None = None) -> None:
        if not self.empty:
            return
        self._allocate(list(self.model.buffers()))
        with self._rank_0_random_stream(), self.device:
            try:
                for initializer in self.initializers:
                    initializer()
            except NotImplementedError as error:
                error.add_note("At stage 3 a parameter has param_dtype here. Fill an fp32 tensor, and copy_() that in.")
                raise
        tensors = self._tensors(self.model)
        if replaced := [name for name, param in self.params.items() if tensors.get(name) is not param]:
            raise RuntimeError(
                f"the initialiser replaced {replaced[0]} with a new parameter. Fill it in place instead."
            )
        for slot, (name, _) in enumerate(self.params.items() if sharded else ()):
            assert sharded
            tensors[name] = sharded.weights[sharded.layout.slots[slot].bucket][sharded.parts[slot]]
        names = sorted(self.empty & tensors.keys())
        self.ranks.meet("the check for uninitialised tensors")
        marks = self.ranks.maximum([self._is_poisoned(tensors[name]) for name in names], "prepare()")
        if missed := [name for name, mark in zip(names, marks, strict=True) if mark]:
            raise RuntimeError(
                f"{', '.join(missed[:5])}{' and more' if missed[5:] else ''} stayed uninitialised. Pass an init_fn "
                "that fills every parameter and buffer of its module, or give the module reset_parameters()."
            )

    @contextlib.contextmanager
    def _rank_0_random_stream(self) -> Iterator[None]:
        on_gpu = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        own = generator.get_state()
        shared = own.to(self.device, copy=True)
        self.ranks.broadcast(shared)
        generator.set_state(shared.cpu())
        try:
            yield
        finally:
            if not torch.equal(own, shared.cpu()):
                generator.set_state(own)
