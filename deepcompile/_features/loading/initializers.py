"""The calls that fill a model built on the meta device, and whether they give what its constructors would have."""

import contextlib
import functools
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._torch import compat

InitFn = Callable[[nn.Module], None]
_RESETS = ("reset_parameters", "_reset_parameters")
_IN_PLACE = {name for name in [*dir(Tensor), *dir(nn.init)] if name[-1] == "_" and name[0] != "_"} - {"requires_grad_"}


def tensors_of(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    return dict(module.named_parameters(recurse=recurse)) | dict(module.named_buffers(recurse=recurse))


def initializers(model: nn.Module, init_fn: InitFn | None) -> Iterator[Callable[[], object]]:
    """The calls that fill the modules with something on meta, in order."""
    for module, init_weights in _meta_modules(model):
        if init_fn:
            yield functools.partial(init_fn, module)
        elif _is_peft_layer(module):
            for adapter, method in _lora_methods(model, module).items():
                yield functools.partial(module.reset_lora_parameters, adapter, method)
        elif init_weights:
            yield functools.partial(init_weights, module)
        elif reset := _reset_of(module):
            yield reset


def _meta_modules(module: nn.Module, inherited: InitFn | None = None) -> Iterator[tuple[Any, InitFn | None]]:
    """Modules with something on meta, children first, each with the nearest _init_weights (transformers' name)."""
    if any(tensor.is_meta for tensor in tensors_of(module).values()):
        init_weights = getattr(module, "_init_weights", inherited)
        for name, child in module.named_children():
            is_adapter = _is_peft_layer(module) and name != "base_layer"
            yield from _meta_modules(child, None if is_adapter else init_weights)
        yield module, init_weights


def _reset_of(module: nn.Module) -> Callable[[], object] | None:
    return next(filter(None, (getattr(module, name, None) for name in _RESETS)), None)


def _comes_from(cls: type, *packages: str) -> bool:
    return cls.__module__.partition(".")[0] in packages


def _is_peft_layer(module: nn.Module) -> bool:
    return "base_layer" in dict(module.named_children()) and any(_comes_from(c, "peft") for c in type(module).__mro__)


def _lora_methods(model: nn.Module, layer: Any) -> dict[str, Any]:
    """How each adapter is initialised. It refuses methods that need the base's values, or that a layer can't redo."""
    configs: Any = next((each.peft_config for each in model.modules() if hasattr(each, "peft_config")), {})
    adapters: Any = layer.r if hasattr(layer, "reset_lora_parameters") and not hasattr(layer, "lora_E") else [None]
    methods = {name: getattr(configs.get(name), "init_lora_weights", None) for name in adapters}
    if any(method not in (True, False, "gaussian") for method in methods.values()):
        path = next(path for path, each in model.named_modules() if each is layer)
        _refuse(f"peft initialises the adapters of {path} itself")
    return methods


def check_initializers(model: nn.Module) -> None:
    """Refuses a model whose construction did more than its initialisers would repeat.

    A meta tensor has no values, but it counts the writes to it. A run on a copy tells how many are accounted for.
    """
    if not any(tensor.is_meta for tensor in tensors_of(model).values()):
        return
    twins: dict[int, Any] = {}
    _meta_twin(model, twins)
    originals = {id(twins[id(tensor)]): (name, tensor) for name, tensor in tensors_of(model).items()}

    def writes(module: nn.Module, call: Callable[[], object]) -> Counter[int]:
        before = {tensor: compat.version_of(tensor) for tensor in tensors_of(module).values()}
        with torch.device("meta"), torch.no_grad(), contextlib.suppress(Exception):  # the real run will raise it
            call()
        return +Counter({id(tensor): compat.version_of(tensor) - count for tensor, count in before.items()})

    # Other real parameters may be empty still: torch.Tensor(size) ignores the meta device.
    in_layers = {id(twins[id(p)]) for each in model.modules() if _reset_of(each) for p in each.parameters(False)}
    accounted: Counter[int] = Counter()
    resetters: dict[int, set[Any]] = {}  # by tensor, the reset_parameters() of the modules that hold it
    for original, init_weights in _meta_modules(model):
        module = twins[id(original)]
        applied = Counter[int]()
        if _is_peft_layer(module):
            for adapter, method in _lora_methods(model, original).items():
                accounted += writes(module, functools.partial(module.reset_lora_parameters, adapter, method))
        elif init_weights:
            owner = twins.get(id(getattr(init_weights, "__self__", None)))
            applied = writes(module, functools.partial(getattr(owner, "_init_weights", init_weights), module))
            # transformers skips its own initialisation on meta.
            if not hasattr(owner, "post_init") or getattr(module, "_is_hf_initialized", False):
                accounted += applied
        if reset := _reset_of(module):
            calls = sum(not _constructor_names(cls, type(module)).isdisjoint(_RESETS) for cls in type(module).__mro__)
            written = writes(module, reset)
            accounted += Counter({key: count * max(calls, 1) for key, count in written.items()})
            applied = applied if init_weights else written
            for key in written.keys() & set(map(id, tensors_of(module, recurse=False).values())):
                resetters.setdefault(key, set()).update([] if init_weights else [getattr(reset, "__func__", reset)])
        for name, tensor in (originals[key] for key in applied if key in originals and key in in_layers):
            if isinstance(tensor, nn.Parameter) and not tensor.is_meta:
                _refuse(f"{name} has values, which the initialiser of {type(module).__name__} would overwrite")

    for key, (name, tensor) in originals.items():
        if tensor.is_meta and key in resetters and compat.version_of(tensor) > accounted[key]:
            _refuse(f"{name} was written to after its layer had initialised it")
        if len(resetters.get(key, ())) > 1:
            warnings.warn(
                f"{name} is tied between layers that initialise it differently, and the last of them wins. "
                "Pass an init_fn to choose, unless you load it afterwards.",
                stacklevel=3,
            )
    self_initialised = {id(originals[key][1]) for key in resetters}
    for module, _ in _meta_modules(model):
        _check_uncounted_writes(module, self_initialised)
    _check_copies(model, {id(originals[key][1]) for key, resets in resetters.items() if resets})


def _check_copies(model: nn.Module, self_initialised: set[int]) -> None:
    """Refuses a parameter that was put into its layer later. It has no write, among others that have some."""
    adapters = {id(param) for each in model.modules() if _is_peft_layer(each) for param in each.parameters()}
    stacks = [each for each in model.modules() if isinstance(each, nn.TransformerEncoder | nn.TransformerDecoder)]
    clones = {id(param) for each in stacks for param in each.layers.parameters()}
    own = self_initialised - adapters
    judged = {name: param for name, param in model.named_parameters() if param.is_meta and id(param) in own}
    unwritten = [name for name, param in judged.items() if not compat.version_of(param) and id(param) not in clones]
    if clones & set(map(id, judged.values())):
        warnings.warn(
            f"each layer of this {type(stacks[0]).__name__} gets values of its own, where ordinary construction copies "
            "one layer. Pass an init_fn to choose, unless you load them afterwards.",
            stacklevel=4,
        )
    if unwritten and any(map(compat.version_of, judged.values())):
        _refuse(f"{unwritten[0]} was copied or replaced after its layer had initialised it")


def _check_uncounted_writes(module: nn.Module, self_initialised: set[int]) -> None:
    """Refuses a constructor whose code may write where no count shows it: through .data, or to a new parameter."""
    own_classes = [cls for cls in type(module).__mro__ if not _comes_from(cls, "torch", "transformers", "peft")]
    names = set().union(*(_constructor_names(cls, type(module)) for cls in own_classes))
    if not names & (_IN_PLACE | {"data", "Parameter"}):
        return
    for name, tensor in tensors_of(module).items():
        if tensor.is_meta and id(tensor) in self_initialised:
            is_named = not names.isdisjoint([name.rpartition(".")[2], "parameters", "named_parameters"])
            is_fresh = compat.version_of(tensor) == 0
            edited = ("data" in names and is_named) or (names & _IN_PLACE and (is_fresh or "data" in names))
            replaced = "." in name and is_fresh and is_named and "Parameter" in names
            if edited or replaced:
                _refuse(f"the constructor of {type(module).__name__} sets values itself, perhaps those of its {name}")


def _constructor_names(cls: type, subclass: type) -> frozenset[str]:
    """The names in the code of the class's own __init__, and of the functions beside it that it may call."""
    names: set[str] = set()
    constructor = inspect.unwrap(vars(cls).get("__init__", len))
    pending = [constructor.__code__] if inspect.isfunction(constructor) else []
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in set(code.co_names) - names - {*_RESETS, "_init_weights", "__init__"}:
            helper = inspect.unwrap(getattr(subclass, name, None) or constructor.__globals__.get(name, len))
            if inspect.isfunction(helper) and helper.__module__.partition(".")[0] == cls.__module__.partition(".")[0]:
                pending.append(helper.__code__)
        names.update(code.co_names)
    return frozenset(names)


def _meta_twin(value: Any, twins: dict[int, Any]) -> Any:
    """A copy of a module tree with new meta tensors. It shares all other attributes, which may not be copyable."""
    if id(value) in twins or value is None:
        return twins.get(id(value))
    if isinstance(value, Tensor):
        twin = torch.empty_like(value, device="meta")
        twins[id(value)] = nn.Parameter(twin, False) if isinstance(value, nn.Parameter) else twin
    else:
        twins[id(value)] = object.__new__(type(value))
        members = vars(twins[id(value)])
        members |= vars(value)
        for table in ("_parameters", "_buffers", "_modules"):
            members[table] = {name: _meta_twin(each, twins) for name, each in members[table].items()}
    return twins[id(value)]


def _refuse(cause: str) -> NoReturn:
    raise RuntimeError(
        f"{cause}, so prepare() can't give this meta model the values of ordinary construction. Pass an init_fn that "
        "fills the meta tensors of the module that it is given; any values will do for those that you load afterwards."
    )
