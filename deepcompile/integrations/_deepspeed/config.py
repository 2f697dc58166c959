"""Checks a DeepSpeed config, fills in its defaults and translates it into `prepare`'s keywords."""

import difflib
import math
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ..._zero.config import MAX_BUCKET_MB
from ..._zero.limits import brief, is_number, plain, shortened
from . import auto
from .config_keys import DTYPES, IGNORED, MOST, MOSTLY_IGNORED, OFFLOADS, SUPPORTED, UNSUPPORTED

_KNOWN = {*SUPPORTED, *IGNORED, *UNSUPPORTED}
_SECTIONS = {key.rpartition(".")[0] for key in _KNOWN} - {""} | MOSTLY_IGNORED
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_OFFLOAD_KEYS = [key for key in SUPPORTED if "offload" in key]
_SCHEDULE_LENGTHS = ("scheduler.params.total_num_steps", "scheduler.params.warmup_num_steps")
_MOST_PROBLEMS = 20
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a name",
    dict: "an object",
    list: "a list",
}


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known key, or the same key in its right section."""
    section, _, leaf = shortened(name).lower().rpartition(".")
    nearest_last = sorted(known, key=lambda key: (key.rpartition(".")[0] == section, key))
    by_leaf = {key.rpartition(".")[2].lower(): key for key in nearest_last}
    matches = difflib.get_close_matches(leaf, by_leaf, n=1, cutoff=0.7)
    return f" Did you mean {by_leaf[matches[0]]!r}?" if matches else ""


def _unquote(value: Any) -> Any:
    """Turns "5e8" and "true" into what they spell."""
    if not isinstance(value, str):
        return plain(value)
    try:
        number = float(value)
    except ValueError:
        return {"true": True, "false": False}.get(value.strip().lower(), value)
    return int(number) if number.is_integer() else number


def checked(key: str, value: Any, kind: Any, least: float | None = None) -> Any:
    """Returns `value` as a `kind`, which is a type or a tuple of choices, or raises."""
    value, most = plain(value), MOST.get(key, 1e300)
    if isinstance(kind, tuple):
        choice = value.lower() if isinstance(value, str) else value
        if choice in kind:
            return kind[kind.index(choice)]
        expected = "one of " + ", ".join(map(repr, kind))
    else:
        if kind in (int, float):
            valid = is_number(value, -most if least is None else least, most) and kind(value) == value
        else:
            valid = value in (0, 1) if kind is bool else isinstance(value, kind)
        if valid:
            return kind(value)
        expected = _KINDS[kind] + (f" of at least {least}" if least is not None else "")
        expected += f", and at most {most:g}" if kind in (int, float) else ""
    raise ValueError(f"{key} must be {expected}, but is {brief(value)}.")


class Settings:
    """A checked config by dotted key, as in `settings["zero_optimization.stage"]`.

    `overridden` names the sections that give way to an object that the caller passed.
    `samples` is the length of the training data, if it is known. `defaults` take the place of DeepSpeed's.
    """

    def __init__(
        self,
        source: Mapping[str, Any] | str | os.PathLike,
        world_size: int,
        args: Any = None,
        overridden: Collection[str] = (),
        samples: int | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        where = "The config" if isinstance(source, Mapping) else source
        if not isinstance(source, Mapping):
            from .config_file import read_config_file  # only files need hjson

            source = read_config_file(os.path.expanduser(source))
        self.raw = source
        self.ignored: list[str] = []
        self._other_offloads: list[str] = []
        self._values = {key: default for key, (_, default, _) in SUPPORTED.items()} | dict(defaults or {})
        self._args, self._overridden = args, overridden
        self._problems: list[str] = []
        self._read_section(self.raw, "")
        if self["fp16.enabled"] and self["bf16.enabled"]:
            self._problems.append("fp16.enabled and bf16.enabled are both true. Choose one.")
        for section in ("optimizer", "scheduler"):
            if self[f"{section}.params"] and not self[f"{section}.type"]:
                self._problems.append(f"{section}.params is given, but {section}.type is missing.")
        self._offload_keys = [key for key in _OFFLOAD_KEYS if self[key] in ("cpu", True)]
        if self["zero_optimization.stage"] == 0:  # DeepSpeed offloads only what it has sharded
            self.ignored += self._offload_keys
            self._offload_keys = []
        if self["zero_optimization.stage"] not in (3, "auto"):
            self.ignored += [key for key in self._other_offloads if "param" in key]
            self._other_offloads = [key for key in self._other_offloads if "param" not in key]
        if DTYPES.get(self["data_types.grad_accum_dtype"]) not in (None, torch.float32):  # sums are always in fp32
            self.ignored.append("data_types.grad_accum_dtype")
        self.shard_key = self._choose_shard_key(world_size)
        if not self._problems:
            try:
                self._complete_batch_keys(world_size)
                self._complete_schedule(world_size, samples)
            except ValueError as problem:
                self._problems.append(str(problem))
        if self._problems:
            if len(self._problems) > _MOST_PROBLEMS:
                self._problems[_MOST_PROBLEMS:] = [f"These are only the first {_MOST_PROBLEMS} problems."]
            raise ValueError("\n  ".join([f"{where} can't be used:", *(shortened(p, 400) for p in self._problems)]))
        self._dtype = next((DTYPES[name] for name in ("fp16", "bf16") if self[f"{name}.enabled"]), None)

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def prepare_keywords(self) -> dict[str, Any]:
        keywords = {
            "zero_stage": self["zero_optimization.stage"],
            "param_dtype": self._dtype,
            "reduce_dtype": DTYPES.get(self["communication_data_type"]),
        }
        # One bucket serves both collectives here, so it has to respect both limits. They count elements.
        limits = [self[f"zero_optimization.{name}_bucket_size"] for name in ("reduce", "allgather")]
        if any(limits):
            size = min(filter(None, limits)) * (self._dtype or torch.float32).itemsize / 2**20
            keywords["bucket_mb"] = min(size, MAX_BUCKET_MB)
        if self._offload_keys == ["compile.offload_opt_states"]:
            keywords.update(offload_optimizer="auto", memory_budget="auto")
        elif self._offload_keys:
            keywords["offload_optimizer"] = True
        keywords.update(OFFLOADS[key] for key in sorted(self._other_offloads))  # True comes after "auto"
        if self.shard_key:
            keywords["shard_size"] = self[self.shard_key]
        return keywords

    def _choose_shard_key(self, world_size: int) -> str | None:
        """The key that gives `shard_size`, if any. MiCS and hpZ both keep stage 3's gathers within groups."""
        mics, hpz = "zero_optimization.mics_shard_size", "zero_optimization.zero_hpz_partition_size"
        given = [key for key, least in ((mics, 1), (hpz, 2)) if self[key] >= least]
        chosen = given[0] if given and self["zero_optimization.stage"] in (3, "auto") else None
        if chosen == hpz and world_size % self[hpz]:
            chosen = None
        self.ignored += [key for key in given if key != chosen]
        return chosen

    def _read_section(self, section: Mapping[str, Any], prefix: str) -> None:
        for name, value in section.items():
            if len(self._problems) > _MOST_PROBLEMS:
                return
            key = "bf16" if f"{prefix}{name}" == "bfloat16" else f"{prefix}{name}"
            if str(name).startswith(("_", "#", "//", "$")) or name == "comment":
                continue
            try:
                self._read(key, _unquote(value))
            except ValueError as problem:
                self._problems.append(str(problem))

    def _read(self, key: str, value: Any) -> None:
        if key not in _KNOWN and key not in _SECTIONS:
            if key.partition(".")[0] in MOSTLY_IGNORED:
                return self.ignored.append(key)
            hint = suggestion(key, _KNOWN | _SECTIONS) or " If it is your own, start its name with _."
            raise ValueError(f"{key} is not a known key.{hint}")
        if value is None and key == "gradient_clipping":
            raise ValueError("gradient_clipping is null. Write 0 for no clipping, or the largest norm.")
        if value is None:
            return
        target = value.get("device", value.get("cpu_checkpointing")) if isinstance(value, Mapping) else value
        if key in OFFLOADS and target in (True, "cpu"):
            self._other_offloads.append(key)
        elif key in IGNORED or key in self._overridden:
            self.ignored.append(key)
        elif key in UNSUPPORTED:
            disabled = isinstance(value, Mapping) and _unquote(value.get("enabled")) is False
            if not disabled and value not in UNSUPPORTED[key]:
                raise ValueError(f"{key} would change the results and is not supported. Remove it.")
        elif key in _SECTIONS:
            self._read_section(checked(key, value, dict), f"{key}.")
        elif key.endswith(".params"):
            params = checked(key, value, dict).items()
            self._values[key] = {name: self._resolve(f"{key}.{name}", item) for name, item in params}
            for name, item in self._values[key].items():
                if type(item) in (int, float):  # torch's classes take nan for a rate
                    checked(f"{key}.{name}", item, type(item))
        elif (value := self._resolve(key, value)) is not None:
            kind, _, least = SUPPORTED[key]
            self._values[key] = checked(key, value, kind, least)

    def _resolve(self, key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [_unquote(item) for item in value]
        if value != "auto" or key in _SCHEDULE_LENGTHS:  # those two wait for the batch size
            return _unquote(value)
        try:
            return auto.value_of(key, self._args)
        except ValueError as problem:
            self._problems.append(str(problem))
            return None

    def _complete_schedule(self, world_size: int, samples: int | None) -> None:
        params, (total_key, warmup_key) = self["scheduler.params"], _SCHEDULE_LENGTHS
        batches = (samples or 0) / (self["train_micro_batch_size_per_gpu"] * world_size)
        batches = math.floor(batches) if self["dataloader_drop_last"] else math.ceil(batches)
        per_epoch = math.ceil(batches / self["gradient_accumulation_steps"])

        def total() -> int:
            if "total_num_steps" in params:
                return checked(total_key, params["total_num_steps"], int, 1)
            return auto.total_steps(warmup_key, self._args, per_epoch)

        if params.get("total_num_steps") == "auto":
            params["total_num_steps"] = auto.total_steps(total_key, self._args, per_epoch)
        if params.get("warmup_num_steps") == "auto":
            params["warmup_num_steps"] = auto.warmup_steps(warmup_key, self._args, total)

    def _complete_batch_keys(self, world_size: int) -> None:
        given = {key: self[key] for key in _BATCH_KEYS if self[key]}
        total, micro, steps = (self[key] for key in _BATCH_KEYS)
        if not total and not micro:
            raise ValueError(f'Set {_BATCH_KEYS[0]} or {_BATCH_KEYS[1]} to a number (not "auto").')
        steps = steps or (total // (micro * world_size) if total and micro else 1)
        micro = micro or total // (steps * world_size)
        product = micro * steps * world_size
        if total not in (None, product):
            raise ValueError(
                f"{_BATCH_KEYS[0]} must equal {_BATCH_KEYS[1]} * {_BATCH_KEYS[2]} * ranks, "
                f"which can't hold for {given} on {world_size} ranks."
            )
        self._values.update(zip(_BATCH_KEYS, (product, micro, steps), strict=True))
