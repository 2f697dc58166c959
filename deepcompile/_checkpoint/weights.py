"""A model's side of a checkpoint: its parameters, buffers and extra state under the plain model's keys."""

from __future__ import annotations

import functools
import hashlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._registry import owner_of, plain_name, states_of, unwrap
from .._state import ModelState
from .shard import Shard

if TYPE_CHECKING:
    from .reader import Checkpoint, Safetensors


def slot_of(param: Tensor) -> tuple[ModelState, int] | None:
    state = owner_of(param)
    return (state, state.slot_of[id(param)]) if state and state.prepared else None


def shard_of(state: ModelState, slot: int, values: Tensor) -> Shard:
    spec = state.layout.slots[slot].spec
    order = sorted(range(len(spec.size)), key=lambda dim: -spec.stride[dim])
    return Shard(values, state.layout.part(slot, state.shard)[1].start, torch.Size(spec.size), order)


def listed(keys: Any) -> str:
    keys = sorted(keys)
    return ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if keys[5:] else "")


class Weights:
    def __init__(self, model: nn.Module) -> None:
        self.module = unwrap(model)
        entries = self.module.state_dict(keep_vars=True)
        self._raw_keys = {plain_name(key): key for key in entries}
        self.entries = {plain_name(key): value for key, value in entries.items()}
        self.keys_of: dict[int, list[str]] = {}  # by a parameter's id; several if it is tied
        for key, value in self.entries.items():
            if isinstance(value, nn.Parameter):
                self.keys_of.setdefault(id(value), []).append(key)
            if not isinstance(value, Tensor) or slot_of(value):
                continue
            if value.is_meta or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                kind = f"{type(value).__name__} on {value.device}"
                raise RuntimeError(f"{key} is a {kind}. Checkpoints take plain or prepared models.")
        self.states = [state for state in states_of(self.module.parameters()) if state.prepared]
        self.group = self.states[0].ranks.group if self.states else None
        self.buffers = {key: value for key, value in self.entries.items() if id(value) not in self.keys_of}

    def collect(self, trainable_only: bool) -> tuple[dict[str, Shard], dict[str, Any]]:
        """This rank's shards of the parameters, and what the manifest says about them."""

        @functools.cache
        def precise(state: ModelState, bucket: int) -> Tensor:
            shard = state.precise_shard(bucket)
            return shard.cpu() if bucket in state.masters else shard  # that is a copy: keep it off the device

        tied: dict[str, str] = {}
        shards, omitted = {}, []
        for key, *aliases in self.keys_of.values():
            param = self.entries[key]
            if trainable_only and not param.requires_grad:
                omitted += [key, *aliases]
                continue
            tied |= dict.fromkeys(aliases, key)
            if place := slot_of(param):
                state, slot = place
                values = precise(state, state.layout.slots[slot].bucket)[state.parts[slot]]
                shards[f"model.{key}"] = shard_of(state, slot, values)
            else:
                shards[f"model.{key}"] = Shard.whole(param)
        return shards, {"tied": tied, "omitted": omitted}

    def buffer_digests(self) -> dict[str, bytes]:
        return {
            key: hashlib.sha256(Shard.whole(value).values.cpu().view(torch.uint8).numpy().data).digest()
            for key, value in self.buffers.items()
            if isinstance(value, Tensor)
        }

    def read(self, source: Checkpoint | Safetensors, own: dict[str, Any], omitted: list[str]) -> dict[str, Any]:
        """Checks the source against the model, and returns this rank's values. Changes nothing."""
        for state in self.states:
            state.refuse_inside_gathered("load()")
        self._check_keys(source, own, omitted)
        values = {key: own[key] if key in own else source.weight(key) for key in self.buffers}
        for keys in self.keys_of.values():
            shard = None
            if place := slot_of(self.entries[keys[0]]):
                state, slot = place
                shard = shard_of(state, slot, state.weight_part(slot))
            for key in (present := [key for key in keys if key in source.shapes]):
                value = source.weight(key, shard)
                first = values.setdefault(keys[0], value)
                if first is not value and not first.isclose(value.to(first), 0, 0, equal_nan=True).all():
                    raise RuntimeError(f"{present[0]} and {key} are tied in the model, but differ in the file.")
        return values

    def _check_keys(self, source: Checkpoint | Safetensors, own: dict[str, Any], omitted: list[str]) -> None:
        stored = {*source.shapes, *own, *omitted}
        missing = [key for key, value in self.entries.items() if stored.isdisjoint(self.keys_of.get(id(value), [key]))]
        # Older Hugging Face files hold rotary_emb.inv_freq for each layer; today's models compute it.
        buffers = [plain_name(name) for name, _ in self.module.named_buffers()]
        computed = [name.split(".")[-2:] for name in buffers if name not in self.entries]
        unknown = [key for key in {*source.shapes, *own} - self.entries.keys() if key.split(".")[-2:] not in computed]
        problems = [f"the file lacks {listed(missing)}"] if missing else []
        problems += [f"the model has no {listed(unknown)}"] if unknown else []
        if problems:
            raise RuntimeError(f"{', and '.join(problems)}. Build the model that was saved.")
        for key, value in self.entries.items():
            shape = getattr(own[key], "shape", None) if key in own else source.shapes.get(key)
            if shape is not None and not key.endswith("_extra_state") and shape != value.shape:
                raise RuntimeError(
                    f"{key} has shape {tuple(shape)} in the file, but {tuple(value.shape)} in the model."
                )

    def restore(self, values: dict[str, Any]) -> None:
        """Collective."""
        unsharded = {}
        for state in self.states:
            state.reclaim_weights()
        for key, value in values.items():
            if not (place := slot_of(self.entries[key])):
                unsharded[self._raw_keys[key]] = value
                continue
            state, slot = place
            if state.params[slot].requires_grad:
                state.ensure_master(state.layout.slots[slot].bucket)
            state.write_part(slot, value)
        for state in self.states:
            for bucket in range(len(state.weights)):
                state.runtime.publish(bucket)
                state.runtime.wait_allgather(bucket)
            torch.autograd.graph.increment_version([*state.params, *state.handles])
        self.module.load_state_dict(unsharded, strict=False)
