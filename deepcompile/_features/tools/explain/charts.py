"""Draws the runtime's events of the last step, as SVG."""

import bisect
from collections.abc import Iterable, Sequence
from html import escape
from types import SimpleNamespace
from typing import Any

import numpy

from ...._zero.state import ModelState
from ...budget.memory import MemoryModel
from ...budget.planner import planners
from ...budget.sizes import format_size
from .facts import memory_plan

_LEFT, _WIDTH = 90, 960  # of the plot
_OPENS = {"reduced": "reduce", "gathered": "gather", "backward done": "backward", "step done": "step"}


def last_step(state: ModelState) -> list[Any]:
    """Without prepare() the runtime sees no optimizer, and a step ends with its backward."""
    events = state.runtime.events
    for last in ("step done", "backward done"):
        if ends := [index for index, event in enumerate(events) if event.kind == last]:
            return events[ends[-2] if ends[1:] else 0 : ends[-1] + 1]
    return []


def timeline(state: ModelState, events: Sequence[Any]) -> str:
    """One row for compute, and one for each bucket."""
    buckets = state.layout.buckets
    row = max(4, min(18, 480 // len(buckets)))
    shapes = [_label(15, "compute")]
    shapes += [_label(26 + row * (n + 0.5) + 3, f"bucket {n}") for n in range(0, len(buckets), -(-14 // row))]

    def bar(kind: str, begin: Any, end: Any) -> None:
        left, right = _x(events, begin), _x(events, end)
        top, height = (2, 18) if end.bucket < 0 else (26 + row * end.bucket, row * 0.85)
        name = kind if end.bucket < 0 else f"{kind}: {buckets[end.bucket].label}"
        shapes.append(
            f'<rect class="{kind}" x="{left:.1f}" y="{top}" '
            f'width="{max(right - left, 1):.1f}" height="{height:.1f}">'
            f"<title>{escape(name)}, {1e3 * (end.seconds - begin.seconds):.2f} ms</title></rect>"
        )

    opened, idle_since = {}, events[0]
    for event in events:
        opened[event.kind, event.bucket] = event
        if event.kind in ("backward", "step"):
            bar("forward", idle_since, event)
        elif event.kind in _OPENS:
            idle_since = event if event.bucket < 0 else idle_since
            for kind in (_OPENS[event.kind], "wait"):
                if begin := opened.pop((kind, event.bucket), None):
                    bar(kind, begin, event)
    return _svg(events, 26 + row * len(buckets), shapes)


def memory_curve(state: ModelState, events: Sequence[Any]) -> str:
    """A stack of the kinds of memory."""
    layout, planner = state.layout, planners.get(state)
    weights = sum(bucket.nbytes for bucket in layout.buckets)
    usage = MemoryModel.usage(*memory_plan(state)) if state.prepared else {"weights": weights}
    grads, stacks = {}, []
    events, activations = _with_activations(events, planner.ledger.history if planner else ())
    for event, held in zip(events, activations, strict=True):
        if event.kind in ("reduce", "reduced"):
            bucket, is_shard = layout.buckets[event.bucket], event.kind == "reduced" and state.config.shards_grads
            whole = bucket.numel * bucket.reduce_dtype.itemsize
            grads[event.bucket] = whole // layout.shards_of(event.bucket) if is_shard else whole
        gathered = event.gathered_bytes * (layout.shards > 1)  # one rank's shard is the whole
        stacks.append([usage["weights"], usage.get("optimizer state", 0), sum(grads.values()), gathered, held])

    most, top, bottom = max(map(sum, stacks)), 10, 190
    shapes = [_label(top + 4, format_size(most)), _label((top + bottom) / 2 + 4, format_size(most / 2))]
    for layer, kind in reversed(list(enumerate(["weights", "state", "gradients", "gathered", "activations"], start=1))):
        levels = [bottom - (bottom - top) * sum(stack[:layer]) / most for stack in stacks]
        points = " ".join(
            f"{_x(events, event):.1f},{level:.1f}"
            for event, before, after in zip(events, [bottom, *levels], [*levels[:-1], bottom], strict=False)
            for level in (before, after)
        )
        shapes.append(f'<polygon class="{kind}" points="{points}"/>')
    return _svg(events, bottom, [*shapes, _label(bottom, "0")])


def _with_activations(events: Sequence[Any], history: Iterable[tuple[float, int]]) -> tuple[list[Any], list[float]]:
    """Adds an event for each graph's call. In between, activations grow or shrink evenly."""
    start, end = events[0].seconds, events[-1].seconds
    points = [(seconds, held) for seconds, held in history if start <= seconds <= end]
    merged = list(events)
    for seconds, _ in points:
        place = bisect.bisect(merged, seconds, key=lambda event: event.seconds)
        merged.insert(place, SimpleNamespace(kind="", seconds=seconds, gathered_bytes=merged[place - 1].gathered_bytes))
    points += [(event.seconds, 0) for event in events if event.kind == "backward done" or event is events[0]]
    times, levels = zip(*sorted(points), strict=True)
    return merged, list(numpy.interp([event.seconds for event in merged], times, levels))


def _x(events: Sequence[Any], event: Any) -> float:
    start, end = events[0].seconds, events[-1].seconds
    return _LEFT + _WIDTH * (event.seconds - start) / (end - start or 1)


def _label(y: float, text: str) -> str:
    return f'<text x="{_LEFT - 8}" y="{y:.0f}" text-anchor="end">{text}</text>'


def _svg(events: Sequence[Any], height: int, shapes: Sequence[str]) -> str:
    milliseconds = 1e3 * (events[-1].seconds - events[0].seconds)
    ticks = "".join(
        f'<line x1="{x}" x2="{x}" y2="{height + 4}"/>'
        f'<text x="{x}" y="{height + 18}" text-anchor="middle">'
        f"{milliseconds * (x - _LEFT) / _WIDTH:,.1f} ms</text>"
        for x in range(_LEFT, _LEFT + _WIDTH + 1, _WIDTH // 5)
    )
    return f'<svg viewBox="0 0 {_LEFT + _WIDTH + 40} {height + 24}">{ticks}{"".join(shapes)}</svg>'
