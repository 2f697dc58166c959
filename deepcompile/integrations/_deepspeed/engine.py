"""The object that `initialize` returns. Its names are DeepSpeed's."""

import contextlib
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

import deepcompile

from ..._features.checkpoint.files import local_path, read_small_file, write_atomically, write_weights
from ..._features.mesh import refuse_split
from ..._torch import compat
from ..._zero.ranks.peers import Peers
from ..._zero.registry import prepared_state
from .._after_save import AfterSave
from . import bare_backward, comm
from .config import Settings
from .loss_scale import LossScale

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def notify(message: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        logging.getLogger("deepcompile").warning("deepcompile: %s", message)


def _read_tag(latest: Path) -> str | None:
    return read_small_file(latest, 4096).decode("utf-8-sig").strip() if latest.exists() else None


def _setting(key: str) -> Callable[["Engine"], Any]:
    return lambda engine: engine._settings[key]


class Engine(torch.nn.Module):
    """Adds accumulation, loss scaling, clipping and scheduling to a prepared model."""

    _misuse: str | None = None  # why the gradients are unfit for a step
    _input_dtype: torch.dtype | None = None

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None,
        lr_scheduler: Any,
        settings: Settings,
        device: torch.device,
        collate_fn: Callable | None,
        prepare_keywords: dict[str, Any],
        input_dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        optimized = {p for group in optimizer.param_groups for p in group["params"]} if optimizer else set()
        self._not_optimized = [name for name, p in model.named_parameters() if p not in optimized]
        refuse_split(model, "DeepSpeed's engine")
        deepcompile.prepare(model, optimizer, device=device, **prepare_keywords)
        self.module, self.optimizer, self.lr_scheduler = model, optimizer, lr_scheduler
        self.config, self.device, self.collate_fn = settings.raw, device, collate_fn
        self.training_dataloader: DataLoader | None = None
        self.global_rank, self.local_rank = dist.get_rank(), comm.get_local_rank()
        self.world_size = self.dp_world_size = dist.get_world_size()
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self.is_compiled = False
        self._settings, self._scale, self._input_dtype = settings, LossScale(settings), input_dtype
        self._accumulated = 0  # calls of step() since the last boundary
        self._forced_boundary: bool | None = None
        self._saw_backward = self._step_applied = False
        self._grad_norm: torch.Tensor | None = None
        self._after_save = AfterSave()

    train_batch_size = _setting("train_batch_size")
    train_micro_batch_size_per_gpu = _setting("train_micro_batch_size_per_gpu")
    gradient_accumulation_steps = _setting("gradient_accumulation_steps")
    gradient_clipping = _setting("gradient_clipping")
    fp16_enabled = _setting("fp16.enabled")
    bfloat16_enabled = _setting("bf16.enabled")

    def __getattr__(self, name: str) -> Any:
        """Looks up on the model what the engine lacks, such as `generate`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "module" and hasattr(self.module, name):
                return getattr(self.module, name)
            raise

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if dtype := self._input_dtype:  # as in DeepSpeed, keyword arguments stay as they are
            args = compat.tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args)
        outputs = self.module(*args, **kwargs)
        if self.optimizer is not None and self._scales_the_loss():
            bare_backward.divide_gradients_of(outputs, self._on_bare_backward)
        return outputs

    def _scales_the_loss(self) -> bool:
        return self._scale.value != 1 or self.gradient_accumulation_steps() > 1

    def _on_bare_backward(self, chained: bool) -> int:
        """Notes a bare backward, and returns its divisor. Only `step` raises, so that the ranks stay together."""
        self._saw_backward = True
        if self._scale.value != 1:
            self._misuse = "loss.backward() omits the loss scale"
        elif chained:
            self._misuse = "where an engine's output is another call's input, loss.backward() divides gradients twice"
        return self.gradient_accumulation_steps()

    def compile(self, backend: str = "inductor", compile_kwargs: dict | None = None, schedule: None = None) -> None:  # type: ignore[override]
        """Compiles the model with deepcompile. `backend` is what runs the rewritten graphs."""
        if backend not in ("inductor", "deepcompile", "eager"):
            raise ValueError(f'backend must be "inductor" or "eager", not {backend!r}.')
        if schedule is not None:
            raise ValueError("schedule= is not supported. Use deepcompile.experimental.register_pass.")
        keywords = {**(compile_kwargs or {}), "backend": "deepcompile"}
        if backend == "eager":
            keywords["options"] = {**keywords.get("options", {}), "compiler": "eager"}
        self.module.compile(**keywords)
        self.is_compiled = True

    def backward(self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        """Adds to the gradients. Returns the loss divided by the accumulation steps."""
        self._require_optimizer()
        if scale_wrt_gas:
            loss = loss / self.gradient_accumulation_steps()
        with contextlib.nullcontext() if self.is_gradient_accumulation_boundary() else self.no_sync():
            scaled = loss.float() * self._scale.value if self.fp16_enabled() else loss
            with bare_backward.already_scaled():
                scaled.backward(retain_graph=retain_graph)
        self._saw_backward = True
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Updates the weights if this is an accumulation boundary. Call it after every `backward`."""
        self._step_applied = False
        if self.is_gradient_accumulation_boundary():
            self._update(lr_kwargs or {})
        else:
            self._accumulated += 1
        self.micro_steps += 1

    def _update(self, lr_kwargs: dict[str, Any]) -> None:
        optimizer, scale = self._require_optimizer(), self._scale.value
        if self._misuse or (self._scales_the_loss() and not self._saw_backward):
            cause = self._misuse or "no backward went through the engine, so nothing has scaled the gradients"
            raise RuntimeError(f"Call engine.backward(loss) before step(): {cause}.")
        for name in self._not_optimized:  # they must not count towards the norm
            self.module.get_parameter(name).grad = None
        if scale != 1:
            for parameter in self.module.parameters():
                if parameter.grad is not None:
                    parameter.grad.div_(scale)
        # The norm is the same on all ranks, so they all take the same decision.
        self._grad_norm = deepcompile.clip_grad_norm_(self.module, self.gradient_clipping() or math.inf)
        check = not self.bfloat16_enabled() or self._settings["bf16.check_grad_overflow"]
        overflow = check and not math.isfinite(self._grad_norm.item())
        self._scale.update(overflow)
        if overflow:
            self.skipped_steps += 1
            change = f" Loss scale: {scale:g}, next {self._scale.value:g}." if self.fp16_enabled() else ""
            notify(f"All ranks skip step {self.global_steps + 1}: the gradients are not finite.{change}")
        else:
            optimizer.step()
            if self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs)
        self._step_applied = not overflow
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        self._start_accumulating()

    def _start_accumulating(self) -> None:
        self.zero_grad()
        self._accumulated, self._saw_backward = 0, False

    def _require_optimizer(self) -> torch.optim.Optimizer:
        if self.optimizer is None:
            raise RuntimeError("This engine has no optimizer. Name one in the config, or pass optimizer=.")
        return self.optimizer

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)
        self._misuse = None

    def no_sync(self) -> contextlib.AbstractContextManager:
        return deepcompile.no_sync(self.module)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        if self._forced_boundary is not None:
            return self._forced_boundary
        return self._accumulated + 1 >= self.gradient_accumulation_steps()

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._forced_boundary = is_boundary

    def was_step_applied(self) -> bool:
        return self._step_applied

    def zero_optimization_stage(self) -> int:
        """The stage in use: for "auto", the one that prepare() has picked."""
        stage = self._settings["zero_optimization.stage"]
        return prepared_state(self.module, "zero_optimization_stage()").config.zero_stage if stage == "auto" else stage

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def loss_scale(self) -> float:
        return self._scale.value

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._require_optimizer().param_groups]

    def get_global_grad_norm(self) -> float | None:
        """The norm at the last boundary, unscaled and before clipping."""
        return None if self._grad_norm is None else self._grad_norm.item()

    def deepspeed_io(
        self,
        dataset: Dataset,
        batch_size: int | None = None,
        *,
        data_sampler: Sampler | None = None,
        collate_fn: Callable | None = None,
        num_local_io_workers: int = 0,
    ) -> DataLoader:
        """A loader of this rank's micro-batches, in DeepSpeed's order."""
        if isinstance(dataset, IterableDataset):
            raise TypeError("An IterableDataset can't be split among the ranks. Build its DataLoader yourself.")
        sampler = DistributedSampler(dataset) if data_sampler is None else data_sampler
        loader = DataLoader(
            dataset,
            batch_size or self.train_micro_batch_size_per_gpu(),
            sampler=sampler,
            collate_fn=collate_fn or self.collate_fn,
            num_workers=num_local_io_workers,
            pin_memory=self.device.type == "cuda",
            drop_last=self._settings["dataloader_drop_last"],
        )
        loader.data_sampler = sampler  # type: ignore[attr-defined]
        return loader

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike,
        tag: Any = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Saves to `save_dir/tag`, then points `save_dir/latest` at it. Every rank calls it.

        With the config's `checkpoint.writer.decoupled`, both go on beside training.
        """
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        if tag == "latest":
            raise ValueError('"latest" is the file that names the newest tag. Choose another tag.')
        if self._accumulated:
            notify(f"{tag} is saved between two boundaries, without the gradients accumulated so far.")
        state = {
            "counters": {name: getattr(self, name) for name in _COUNTERS},
            "loss_scale": self._scale.state_dict(),
            "lr_scheduler": self.lr_scheduler.state_dict() if self.lr_scheduler else None,
            "client_state": client_state or {},
        }
        folder = local_path(save_dir).absolute()
        save = deepcompile.save(
            folder / tag,
            self.module,
            self.optimizer,
            {"engine": state},
            trainable_only=exclude_frozen_parameters,
            background=self._settings["checkpoint.writer.decoupled"],
        )
        earlier, self._after_save = self._after_save, AfterSave(save)

        def point_latest() -> None:
            if save_latest:
                self._after_save.then(lambda: write_atomically(folder / "latest", lambda f: f.write_text(tag, "utf-8")))
            earlier.wait_for_steps()

        self._on_rank_0(point_latest)
        return True

    def wait_for_save(self) -> None:
        """Waits until a background save has committed and `latest` names it, or raises. Every rank calls it."""
        self._after_save.wait_for_commit()
        self._on_rank_0(self._after_save.wait_for_steps)

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Resumes, and returns the path and the client state, or two Nones if nothing was saved. Collective."""
        if self._settings["checkpoint.writer.decoupled"]:
            self.wait_for_save()
        load_dir = local_path(load_dir)
        if tag is None:
            latest = load_dir / "latest"
            tag = self._on_rank_0(lambda: _read_tag(latest))
            if tag is None:
                notify(f"Nothing was loaded: {latest} doesn't exist.")
                return None, None
        path = load_dir / str(tag)
        optimizer = self.optimizer if load_optimizer_states and not load_module_only else None
        keep_schedule = optimizer is not None and not load_lr_scheduler_states and self.lr_scheduler
        rates = [float(rate) for rate in self.get_lr()] if keep_schedule else None
        try:
            extra = deepcompile.load(path, self.module, optimizer, strict=load_module_strict)
        except RuntimeError as error:
            for theirs, ours in (("strict=False", "load_module_strict"), ("optimizer=None", "load_optimizer_states")):
                if theirs in str(error):
                    error.add_note(f"In load_checkpoint(), {theirs} is {ours}=False.")
            raise
        self._start_accumulating()
        if not isinstance(extra, dict) or "engine" not in extra:  # not written by an engine
            return str(path), {}
        state = extra["engine"]
        if not load_module_only:
            for name in _COUNTERS:
                setattr(self, name, state["counters"][name])
            if load_optimizer_states:
                self._scale.load_state_dict(state["loss_scale"])
            if load_lr_scheduler_states and self.lr_scheduler and state["lr_scheduler"]:
                self.lr_scheduler.load_state_dict(state["lr_scheduler"])
                if optimizer is None and hasattr(self.lr_scheduler, "get_last_lr"):
                    rates = self.lr_scheduler.get_last_lr()
        if rates:  # the rates live in the optimizer, but have to follow the scheduler
            for group, rate in zip(self._require_optimizer().param_groups, rates, strict=True):
                group["lr"] = rate
        return str(path), {**state["counters"], **state["client_state"]}

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the whole weights in the compute dtype, at any stage. Every rank calls it."""
        weights = deepcompile.full_state_dict(self.module, rank0_only=True, trainable_only=exclude_frozen_parameters)

        def write() -> None:
            for name, parameter in self.module.named_parameters(remove_duplicate=False):
                if name in weights:
                    weights[name] = weights[name].to(parameter.dtype)
            write_weights(local_path(save_dir) / save_filename, weights)

        self._on_rank_0(write)
        return True

    def _on_rank_0(self, action: Callable[[], Any]) -> Any:
        """Runs `action` on rank 0. Every rank gets its result, or raises if it failed. Collective."""
        peers = Peers(dist.group.WORLD, self.device)
        with peers.together():
            result = None if peers.rank else action()
        return peers.gather(result)[0]
