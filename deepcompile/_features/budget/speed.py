"""How fast a device is."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Speed(NamedTuple):
    """What a device does in a second, and how it shares itself with collectives. The defaults are an H100's in bf16."""

    flops: float = 6.5e14
    memory_bytes: float = 2.5e12
    host_bytes: float = 2.5e10  # to or from the host
    drag: float = 0.1  # the share by which a collective slows the kernels beside it
    handover: float = 0.4  # how long a collective waits for room on the device, as a share of a typical matmul


def measure_speed(device: torch.device, dtype: torch.dtype) -> Speed:
    """Times a matmul and a copy."""
    on_gpu, generator = device.type == "cuda", torch.Generator(device)
    side = 4096 if on_gpu else 128
    left, right = torch.randn(2, side, side, device=device, dtype=dtype, generator=generator)
    source, target = torch.zeros(2, 2**26 if on_gpu else 2**22, device=device, dtype=torch.uint8)
    flops, copied = 2 * side**3 / _seconds(lambda: left @ right, device), _seconds(lambda: target.copy_(source), device)
    if on_gpu:
        return Speed(flops, 2 * len(source) / copied)
    return Speed(
        flops, 2 * len(source) / copied, len(source) / copied, drag=0.5, handover=0
    )  # gloo uses the same cores


def _seconds(run: Callable[[], object], device: torch.device, repeats: int = 4) -> float:
    def once() -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            run()
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - started) / repeats

    return min(once() for _ in range(3))
