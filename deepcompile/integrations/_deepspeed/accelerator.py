"""`deepcompile.accelerator`: DeepSpeed's `get_accelerator()`, over torch.cuda or torch.cpu."""

from typing import Any

import torch
import torch.distributed as dist

_ON_BOTH = {"Event", "Stream", "current_device", "current_stream", "device_count", "is_available", "set_device"}
_ON_BOTH |= {"stream", "synchronize"}
# A CPU has no device memory, so there these do nothing and return 0.
_MEMORY = {"empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated"}
_MEMORY |= {"memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"}
_SEEDING = {"manual_seed", "manual_seed_all", "initial_seed", "get_rng_state", "set_rng_state"}
_OLD_NAMES = {"memory_cached": "memory_reserved", "max_memory_cached": "max_memory_reserved"}


class Accelerator:
    @property
    def _on_gpu(self) -> bool:
        """Whether the job runs on GPUs, as `init_distributed` decides it."""
        return torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo")

    def device_name(self, device_index: int | None = None) -> str:
        if not self._on_gpu:
            return "cpu"
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "nccl" if self._on_gpu else "gloo"

    def is_bf16_supported(self) -> bool:
        return not self._on_gpu or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory() if self._on_gpu else tensor

    def __getattr__(self, name: str) -> Any:
        name = _OLD_NAMES.get(name, name)
        if name not in _ON_BOTH | _MEMORY | _SEEDING:
            raise AttributeError(f"deepcompile's get_accelerator() has no {name}. Use torch.cuda directly.")
        if self._on_gpu:
            return getattr(torch.cuda, name)
        if name in _MEMORY:
            return lambda *args, **kwargs: 0
        return getattr(torch, name.removesuffix("_all")) if name in _SEEDING else getattr(torch.cpu, name)


def get_accelerator() -> Accelerator:
    """The device that this job trains on, with DeepSpeed's methods. See docs/deepspeed.md."""
    return Accelerator()
