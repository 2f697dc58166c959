"""How fast a device is."""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..._torch import extras

_SETTLING_SECONDS, _TIMED_SECONDS = 0.3, 0.1  # under load, a GPU takes a while to lower its clock


class Speed(NamedTuple):
    """What a device does in a second, and how it shares itself with collectives. The defaults are an H100's in bf16."""

    flops: float = 6.8e14
    memory_bytes: float = 2.8e12
    host_bytes: float = 2.5e10  # to or from the host
    drag: float = 0.12  # the share by which a collective slows the kernels beside it
    handover: float = 0.4  # how long a collective waits for room on the device, as a share of a typical matmul


def measure_speed(device: torch.device, dtype: torch.dtype) -> Speed:
    """Times a matmul and a copy, in a few milliseconds."""
    on_gpu = device.type == "cuda"
    multiply, flops = _matmul(4096 if on_gpu else 128, device, dtype)
    source, target = torch.zeros(2, 2**26 if on_gpu else 2**22, device=device, dtype=torch.uint8)
    multiplied, copied = (
        min(_seconds(run, device, 4) for _ in range(3)) for run in (multiply, lambda: target.copy_(source))
    )
    speed = Speed(flops / multiplied, 2 * len(source) / copied)
    return (
        speed if on_gpu else speed._replace(host_bytes=len(source) / copied, drag=0.5, handover=0)
    )  # gloo takes a core


def with_host_link(speed: Speed, device: torch.device) -> Speed:
    """Times a GPU's copies to and from the host, and takes the slower. All ranks do so at once, as in a step."""
    near = torch.empty(2**25, dtype=torch.uint8, device=device)
    far = torch.empty_like(near, device="cpu", pin_memory=True)
    copies = [functools.partial(target.copy_, source, True) for target, source in ((near, far), (far, near))]
    seconds = max(min(_seconds(copy, device, 4) for _ in range(2)) for copy in copies)
    del far, copies
    extras.free_unused_pinned_memory(device)
    return speed._replace(host_bytes=len(near) / seconds)


def under_load(speed: Speed, device: torch.device, dtype: torch.dtype, send_for: Callable[[float], None]) -> Speed:
    """Corrects a GPU's speed by half a second of matmuls: alone, and then beside `send_for(seconds)`."""
    multiply, flops = _matmul(8192, device, dtype)
    settling, timed = (math.ceil(seconds * speed.flops / flops) for seconds in (_SETTLING_SECONDS, _TIMED_SECONDS))
    _seconds(multiply, device, settling)
    alone = _seconds(multiply, device, timed)
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    for _ in range(timed // 2):  # these keep the clock down while the host queues the collectives
        multiply()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        send_for(1.5 * _TIMED_SECONDS)
    main.synchronize()
    beside = _seconds(multiply, device, timed)
    side.synchronize()
    return speed._replace(flops=flops / alone, drag=min(max(beside / alone - 1, 0.02), 0.5))


def _matmul(side: int, device: torch.device, dtype: torch.dtype) -> tuple[Callable[[], object], int]:
    """A function that multiplies two random matrices, and its flops."""
    left, right = torch.randn(2, side, side, device=device, dtype=dtype, generator=torch.Generator(device))
    return lambda: left @ right, 2 * side**3


def _seconds(run: Callable[[], object], device: torch.device, repeats: int) -> float:
    """For each call, on the current stream."""
    started = time.perf_counter()
    for _ in range(repeats):
        run()
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return (time.perf_counter() - started) / repeats
