"""A model's side of a checkpoint: its parameters, buffers and extra state under the plain model's keys."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch.modules import plain_name
from ..._zero.kernels import checksum
from ..._zero.registry import state_of
from ..._zero.sharded.tensor import ShardedTensor
from ..._zero.state import ModelState
from ..._zero.state_dict import StateDict, has_master
from .dcp.ranges import FlatRange, range_of
from .lora import base_keys

if TYPE_CHECKING:
    from .reader import Checkpoint, Safetensors

_FROM_PRETRAINED = (
    " A Hub checkpoint's keys and shapes often aren't the model's: load it with from_pretrained() before prepare(), "
    "on rank 0 alone if memory is short, with the other ranks' model on the meta device."
)
_ON_META = " Call prepare(device=) first. Under a Trainer, use from_pretrained() on rank 0, and meta on the others."


def slot_of(param: Tensor) -> tuple[ModelState, int] | None:
    state = state_of(param)
    return (state, state.slot_of[id(param)]) if state and state.prepared else None


def true_shape(tensor: Tensor) -> torch.Size:
    """Its shape, or that of the DTensor whose local tensor it is."""
    return range_of(*place).shape if (place := slot_of(tensor)) else tensor.shape


def listed(keys: Any) -> str:
    keys = sorted(keys)
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if keys[5:] else "")


class Digest(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    sha256: bytes


class Weights:
    def __init__(self, module: nn.Module, states: list[ModelState]) -> None:
        self.module, self.states, self._state_dict = module, states, StateDict(module)
        self._raw_keys = {plain_name(key): key for key in self._state_dict.entries}
        self.entries = {plain_name(key): value for key, value in self._state_dict.entries.items()}
        self.keys_of: dict[int, list[str]] = {}  # by a parameter's id; several if it is tied
        for key, value in self.entries.items():
            if isinstance(value, nn.Parameter):
                self.keys_of.setdefault(id(value), []).append(key)
            if not isinstance(value, Tensor) or slot_of(value):
                continue
            if isinstance(value, ShardedTensor):
                name = next(iter(self._state_dict.hidden), self._raw_keys[key])
                raise RuntimeError(self._state_dict.blame(name, f"{key} stands for shards without being a parameter"))
            if value.is_meta or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                kind = f"{type(value).__name__} on {value.device}"
                remedy = _ON_META if value.is_meta else ""
                raise RuntimeError(f"{key} is a {kind}. Checkpoints take plain or prepared models.{remedy}")
        self.buffers = {key: value for key, value in self.entries.items() if id(value) not in self.keys_of}

    def refuse_hidden(self, ids: set[int], consequence: str) -> None:
        for name, param in self._state_dict.hidden.items():
            if id(param) in ids:
                raise RuntimeError(self._state_dict.blame(name, consequence))

    def beyond_base(self) -> set[str]:
        """The keys of the parameters that are trainable, or whose part on this rank is no longer the pretrained one."""
        intact: set[Any] = {None}  # nothing is known of a parameter that is not prepared
        intact |= {
            (state, slot)
            for state in self.states
            for slot, _ in state.weights.checksums(state.weights.base).items() & state.weights.base.items()
        }
        params = {key: self.entries[key] for key, *_ in self.keys_of.values()}
        return {key for key, param in params.items() if param.requires_grad or slot_of(param) not in intact}

    def collect(self, wanted: set[str] | None) -> tuple[dict[str, FlatRange], dict[str, Any]]:
        """This rank's shards of all or the `wanted` parameters, and the manifest's facts. Read them with `precise`."""
        rounded = {id(param) for param in self._state_dict.hidden.values() if has_master(param)}
        self.refuse_hidden(rounded, "it can't be saved at master precision")
        self._state_dict.check_complete("save()", trainable_only=wanted is not None, required=True)
        tied: dict[str, str] = {}
        shards, omitted = {}, []
        for key, *aliases in self.keys_of.values():
            param = self.entries[key]
            if wanted is not None and key not in wanted:
                omitted += [key, *aliases]
                continue
            tied |= dict.fromkeys(aliases, key)
            if place := slot_of(param):
                state, slot = place
                bucket = state.layout.slots[slot].bucket
                values = state.weights.master(bucket)[state.shard.parts[slot]]
                shards[f"model.{key}"] = range_of(state, slot, values)
            else:
                shards[f"model.{key}"] = FlatRange.whole(param)
        return shards, {"tied": tied, "omitted": omitted}

    def precise(self, shards: dict[str, FlatRange]) -> Iterator[tuple[str, FlatRange]]:
        """The shards, with any edits of the weights in them. That takes device memory, so it goes bucket by bucket."""
        places = {f"model.{key}": slot_of(self.entries[key]) for key, *_ in self.keys_of.values()}
        buckets: dict[tuple[ModelState, int], list[tuple[str, slice]]] = {}
        for key, shard in shards.items():
            if place := places.get(key):
                state, slot = place
                buckets.setdefault((state, state.layout.slots[slot].bucket), []).append((key, state.shard.parts[slot]))
            else:
                yield key, shard
        for (state, bucket), parts in buckets.items():
            values = state.weights.precise_shard(bucket)
            yield from ((key, shards[key].holding(values[part])) for key, part in parts)

    def checksums(self, shards: dict[str, FlatRange], world: int) -> dict[tuple[str, Any], int]:
        """By key and start, for the parameters whose copies on the `world` ranks may have parted."""
        unsure = {}
        for key, *_ in self.keys_of.values() if world > 1 else ():
            place, shard = slot_of(self.entries[key]), shards.get(f"model.{key}")
            is_one = place and place[0].ranks.size == world and not place[0].is_mesh
            if shard and shard.is_saved and not is_one:
                unsure[f"model.{key}"] = shard
        return {
            (key.removeprefix("model."), (each.start, each.split and each.split.runs)): checksum(each.values)
            for key, each in self.precise(unsure)
        }

    def buffer_digests(self) -> dict[str, Digest]:
        digests = {}
        for key, value in self.buffers.items():
            if isinstance(value, Tensor):
                data = FlatRange.whole(value).values.cpu().view(torch.uint8).numpy().data
                digests[key] = Digest(value.shape, value.dtype, hashlib.sha256(data).digest())
        return digests

    def collect_buffers(
        self, digests: dict[str, Digest], first: dict[str, Digest]
    ) -> tuple[dict[str, FlatRange], dict[str, Any]]:
        """What this rank holds of rank 0's buffers, whose digests are `first`; and the buffers that are its own."""
        shards, own = {}, {}
        for key, value in self.buffers.items():
            digest = first.get(key)
            if digest and digest == digests.get(key):
                shards[f"model.{key}"] = FlatRange.whole(value)
                continue
            own[key] = value.detach().clone() if isinstance(value, Tensor) else value
            if digest:
                nothing = torch.empty(0, dtype=digest.dtype)
                shards[f"model.{key}"] = FlatRange(nothing, 0, digest.shape, range(len(digest.shape)))
        return shards, own

    def read(
        self, source: Checkpoint | Safetensors, own: dict[str, Any], omitted: list[str], strict: bool
    ) -> dict[str, Any]:
        """Checks the source against the model, and returns this rank's values. Changes nothing."""
        for state in self.states:
            state.weights.refuse_inside_gathered("load()")
        self._check_keys(source, own, omitted, strict)
        stored = [key for key in self.buffers if key in own or key in source.shapes]
        values = {key: own[key] if key in own else source.weight(key) for key in stored}
        for keys in self.keys_of.values():
            shard = range_of(*place) if (place := slot_of(self.entries[keys[0]])) else None
            for key in (present := [key for key in keys if key in source.shapes]):
                value = source.weight(key, shard)
                first = values.setdefault(keys[0], value)
                if first is not value and not first.isclose(value.to(first), 0, 0, equal_nan=True).all():
                    raise RuntimeError(f"{present[0]} and {key} are tied in the model, but differ in the file.")
        return values

    def read_pretrained(self, source: Safetensors, strict: bool) -> dict[str, Any]:
        """As read(). If the files hold the base of a model with LoRA, its adapters keep their values."""
        if (stored_as := base_keys(self.module, self.entries, source.shapes)) is None:
            return self.read(source, {}, [], strict)
        source.rename(stored_as)
        return self.read(source, {}, [key for key in self.entries if key not in stored_as], strict)

    def _check_keys(
        self, source: Checkpoint | Safetensors, own: dict[str, Any], omitted: list[str], strict: bool
    ) -> None:
        stored = {*source.shapes, *own, *omitted}
        missing = [key for key, value in self.entries.items() if stored.isdisjoint(self.keys_of.get(id(value), [key]))]
        # Older Hugging Face files hold rotary_emb.inv_freq for each layer; today's models compute it.
        buffers = [plain_name(name) for name, _ in self.module.named_buffers()]
        computed = [name.split(".")[-2:] for name in buffers if name not in self.entries]
        unknown = [key for key in {*source.shapes, *own} - self.entries.keys() if key.split(".")[-2:] not in computed]
        problems = [f"the file lacks {listed(missing)}"] if missing else []
        problems += [f"the model has no {listed(unknown)}"] if unknown else []
        advice = _FROM_PRETRAINED if hasattr(self.module, "save_pretrained") else ""
        if problems and strict:
            skipping = ", or pass strict=False to skip these keys" * (not self.entries.keys().isdisjoint(source.shapes))
            raise RuntimeError(f"{', and '.join(problems)}. Build the model that was saved{skipping}.{advice}")
        for key, value in self.entries.items():
            shape = getattr(own[key], "shape", None) if key in own else source.shapes.get(key)
            if shape is not None and not key.endswith("_extra_state") and shape != true_shape(value):
                raise RuntimeError(
                    f"{key} has shape {tuple(shape)} in the file, but {tuple(true_shape(value))} in the model.{advice}"
                )
        if problems:
            skipped = {"Missing in the file": missing, "Not in the model": unknown}
            lists = [f"{label}: {', '.join(sorted(keys))}." for label, keys in skipped.items() if keys]
            warnings.warn(f"load() skipped some keys. {' '.join(lists)}{advice}", stacklevel=1)

    def restore(self, values: dict[str, Any], is_pretrained: bool) -> None:
        """Gives the model the values that `read` returned. Collective."""
        parts = {key: value for key, value in values.items() if slot_of(self.entries[key])}
        rest = {self._raw_keys[key]: value for key, value in values.items() if key not in parts}
        # A hook that renames a parameter has a load hook that looks for that key.
        names = {name for name, _ in self.module.named_parameters(remove_duplicate=False)}
        keys = [self._raw_keys[alias] for key in parts for alias in self.keys_of[id(self.entries[key])]]
        renamed = {key: self._state_dict.entries[key] for key in keys if key not in names}
        self._write_parts(parts)
        self.module.load_state_dict(rest | renamed, strict=False)
        if renamed:  # loading them into themselves has rounded their masters
            self._write_parts(parts)
        for state in self.states if is_pretrained else ():
            state.weights.note_base()

    def _write_parts(self, parts: dict[str, Tensor]) -> None:
        for state in self.states:
            state.weights.reclaim()
        for key, value in parts.items():
            place = slot_of(self.entries[key])
            assert place
            state, slot = place
            if state.params[slot].requires_grad:
                state.weights.ensure_master(state.layout.slots[slot].bucket)
            state.weights.write_part(slot, value)
        for state in self.states:
            for bucket in range(len(state.weights.flats)):
                state.runtime.shard_changed(bucket)
                state.runtime.wait_allgather(bucket)
            state.weights.homes.copy_out(range(len(state.params)))
            torch.autograd.graph.increment_version([*state.params, *state.handles])
