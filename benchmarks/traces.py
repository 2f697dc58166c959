"""Reads what a GPU did from the events of torch.profiler's trace."""

from collections import Counter
from typing import Any

import link

Events = list[dict[str, Any]]


def between_marks(events: Events) -> Events:
    """The GPU's work between two kernels of torch.cuda._sleep, cut to that time. Without those, everything."""
    marks = sorted(each["ts"] for each in events if each.get("cat") == "kernel" and "spin_kernel" in each["name"])
    if not marks:
        return events
    spans = [
        (each, max(each["ts"], marks[0]), min(each["ts"] + each["dur"], marks[-1])) for each in events if "dur" in each
    ]
    return [each | {"ts": start, "dur": end - start} for each, start, end in spans if start < end]


def gpu_times(events: Events) -> dict[str, float]:
    """In ms. From its first work to its last, the GPU only computes or copies, only sends, does both, or neither."""
    kernels = [event for event in events if event.get("cat") == "kernel"]
    copies = [event for event in events if event.get("cat") in ("gpu_memcpy", "gpu_memset")]
    sends, computes = [each for each in kernels if is_link(each)], [each for each in kernels if not is_link(each)]
    if not (work := kernels + copies):
        return dict.fromkeys(["compute_ms", "copies_ms"], 0)
    span = (max(event["ts"] + event["dur"] for event in work) - min(event["ts"] for event in work)) / 1e3
    sending, working, busy = busy_ms(sends), busy_ms(computes + copies), busy_ms(work)
    return {
        "compute_ms": busy_ms(computes),
        "copies_ms": busy_ms(copies),
        "kernels_ms": sum(event["dur"] for event in computes) / 1e3,
        "computes_ms": busy - sending,
        "sends_ms": busy - working,
        "both_ms": sending + working - busy,
        "neither_ms": span - busy,
    }


def is_link(kernel: dict[str, Any]) -> bool:
    return "nccl" in kernel["name"].lower() or link.KERNEL in kernel["name"]


def busy_ms(events: Events) -> float:
    """The time during which at least one of these events was running."""
    total, covered_until = 0.0, float("-inf")
    for start, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        total += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total / 1e3


def kernel_table(events: Events) -> str:
    """The kernels and copies that took longest in all."""
    calls, microseconds = Counter[str](), Counter[str]()
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            calls[event["name"]] += 1
            microseconds[event["name"]] += event["dur"]
    return "\n".join(f"{us / 1e3:9.2f} ms {calls[name]:6} x {name[:140]}" for name, us in microseconds.most_common(45))
