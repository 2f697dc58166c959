"""How much memory the activations of a forward and its backward need, and which to keep. Pure arithmetic."""

import bisect
import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from .sizes import format_size
from .speed import Speed

_SUMS = "saved", "forward", "flops", "forward_flops", "traffic"
MOST_NAMED = 3  # kinds of tensors, in an error
PARKING_SHARE = 0.8  # of a forward, in which activations should have left: the peak comes before its very end


class Tensors(NamedTuple):
    """Tensors of one form, from one place in the model."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    source: str
    copies: int = 1

    @property
    def nbytes(self) -> int:
        return self.copies * self.itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        copies = f"{self.copies} of " * (self.copies > 1)
        return f"{copies}{self.dtype}{list(self.shape)} from {self.source} ({format_size(self.nbytes)})"


@dataclass(frozen=True)
class Activations:
    """One call of a graph, in bytes. Neither its inputs nor the slots of gradients are counted."""

    saved: int = 0  # from forward until backward, its outputs included
    forward: int = 0  # the most alive at once
    # Along backward: the gradient elements made so far, and the most alive until the next gradient.
    curve: Sequence[tuple[int, int]] = ()
    flops: int = 0  # of both directions
    forward_flops: int = 0
    traffic: int = 0  # bytes that kernels write and read, in both directions
    largest_saved: Sequence[Tensors] = ()
    largest_at_peak: Sequence[Tensors] = ()

    @functools.cached_property
    def peak(self) -> int:
        return max(self.forward, self.saved, *(nbytes for _, nbytes in self.curve))

    @property
    def gradients(self) -> int:
        return self.curve[-1][0] if self.curve else 0

    def checkpointed(self, inputs: int) -> Self:
        """The call inside a checkpoint, which keeps only its inputs. Backward first runs forward again."""
        first = [(0, self.forward + inputs)]
        curve = [(made, inputs + each) for made, each in [*first, *self.curve]]
        return replace(self, saved=inputs, curve=curve, flops=self.flops + self.forward_flops, largest_saved=())

    def __mul__(self, factor: float) -> Self:
        curve = [(made, int(nbytes * factor)) for made, nbytes in self.curve]
        sums: dict[str, Any] = {name: int(getattr(self, name) * factor) for name in _SUMS}
        return type(self)(curve=curve, **sums)

    def __add__(self, other: Self) -> Self:
        """The sum of two parts of one graph."""
        curve = [(made, own + more) for (made, own), (_, more) in zip(self.curve, other.curve, strict=True)]
        return type(self)(curve=curve, **{name: getattr(self, name) + getattr(other, name) for name in _SUMS})

    def seconds(self, speed: Speed) -> float:
        """For forward and backward."""
        return self.flops / speed.flops + self.traffic / speed.memory_bytes

    def saving(self, lean: Self, speed: Speed) -> float:
        """Seconds for each byte that this keeps more than `lean`. The rest must at least be written and read again."""
        return max(lean.flops - self.flops, 0) / speed.flops / max(self.saved - lean.saved, 1) + 2 / speed.memory_bytes


@dataclass(frozen=True)
class Call:
    """A graph's turn in a forward. Its `level` says which of the options it takes."""

    options: Sequence[Activations] = (Activations(),)  # from the one that recomputes most to the fastest
    after: int = 0  # what eager code and graphs without gradients need before the next call, and free again
    may_park: bool = False  # what it saves can go to the host

    def __mul__(self, factor: float) -> Self:
        return type(self)([option * factor for option in self.options], int(self.after * factor), self.may_park)

    def _sizes(self) -> tuple[int, int, int]:
        return self.options[0].saved, self.options[0].peak, self.options[-1].saved

    def outweighs(self, other: Self) -> bool:
        return self.options is not other.options and sum(self._sizes()) > sum(other._sizes())

    def growth(self, earlier: Self) -> float:
        sizes = zip(self._sizes(), earlier._sizes(), strict=True)
        return max((now / before for now, before in sizes if before), default=1)

    def moments(self, level: int, made_before: int) -> Iterator[tuple[int, int]]:
        """The gradient elements that exist, and the bytes of activations besides those of earlier calls."""
        option = self.options[level]
        yield 0, max(option.forward, option.saved + self.after)
        yield from ((made_before + made, nbytes) for made, nbytes in option.curve)


class Calls:
    """The calls of one forward, in order. `gradient_bytes` tells the memory that so many gradient elements take."""

    def __init__(self, calls: Sequence[Call], gradient_bytes: Callable[[int], int]) -> None:
        self.calls, self._gradient_bytes = calls, gradient_bytes
        made = itertools.accumulate((call.options[0].gradients for call in reversed(calls)), initial=0)
        self._made_before = list(made)[-2::-1]  # backward comes to the later calls first
        self._needs = [
            [self.need(index, call, level) for level in range(len(call.options))] for index, call in enumerate(calls)
        ]

    def need(self, index: int, call: Call, level: int) -> int:
        """The peak of a call in this place, with gradients but without what earlier calls hold."""
        moments = call.moments(level, self._made_before[index])
        return max(self._gradient_bytes(made) + nbytes for made, nbytes in moments)

    def moments(self, levels: Sequence[int], gone: Sequence[int] = ()) -> Iterator[tuple[int, int]]:
        """The bytes of gradients and of activations, whenever their sum may peak. `gone` is as from gone()."""
        held = 0
        for index, (call, level) in enumerate(zip(self.calls, levels, strict=True)):
            earlier = max(held - gone[index], 0) if gone else held
            for made, nbytes in call.moments(level, self._made_before[index]):
                yield self._gradient_bytes(made), earlier + nbytes
            held += call.options[level].saved

    def gone(self, levels: Sequence[int], most: int) -> list[int]:
        """By call, the bytes that can be on the host while it runs. The last two calls' are its input, or under way."""
        gone, held, parkable, recent = [], 0, 0, deque[int](maxlen=2)
        for call, level in zip(self.calls, levels, strict=True):
            gone.append(max(min(min(parkable, held) - sum(recent), most), 0))
            held += (saved := call.options[level].saved)
            if call.may_park:
                parkable += saved
                recent.append(saved)
        return gone

    def largest_tensors(self, most_parked: int) -> list[Tensors]:
        """Those that are on the device at the peak of the leanest levels."""
        leanest = [call.options[0] for call in self.calls]
        held = list(itertools.accumulate((each.saved for each in leanest), initial=0))
        gone = self.gone([0] * len(leanest), most_parked)
        place = max(range(len(leanest)), key=lambda index: held[index] - gone[index] + self._needs[index][0])
        earlier = leanest[bisect.bisect_left(held, gone[place]) : place]
        copies = Counter[Tensors]()
        for tensors in itertools.chain(leanest[place].largest_at_peak, *(each.largest_saved for each in earlier)):
            copies[tensors._replace(copies=1)] += tensors.copies
        alive = (tensors._replace(copies=count) for tensors, count in copies.items())
        return sorted(alive, key=lambda each: -each.nbytes)[:MOST_NAMED]

    def needs_from(self, levels: Sequence[int]) -> list[int]:
        """For each call, the peak of it and the later ones together. The last entry is for none."""
        needs = [0]
        for call, level, own in zip(self.calls[::-1], levels[::-1], self._needs[::-1], strict=True):
            needs.append(max(own[level], call.options[level].saved + needs[-1]))
        return needs[::-1]

    def keep(self, room: int, speed: Speed, parked: int = 0) -> list[int]:
        """Levels that fit. Raises one at a time, first where a byte saves most time.

        What is `parked` adds to the room, but for that of a single call and the two before it.
        """
        levels = [0] * len(self.calls)
        held = itertools.accumulate((call.options[0].saved for call in self.calls), initial=0)
        spare = _Spare([room + parked - before - needs[0] for before, needs in zip(held, self._needs, strict=False)])
        for _, _, index, level in sorted(self._offers(speed), reverse=True):
            options, needs, current = self.calls[index].options, self._needs[index], levels[index]
            more, own = options[level].saved - options[current].saved, needs[level] - needs[current]
            fits_by_itself = not parked or needs[level] + min(index, 2) * options[level].saved <= room
            if fits_by_itself and spare.take(index, own, more):
                levels[index] = level
        return levels

    def recomputing(self, levels: Sequence[int], speed: Speed) -> float:
        """The seconds that these levels take longer than the fastest."""
        pairs = ((call.options[level], call.options[-1]) for call, level in zip(self.calls, levels, strict=True))
        return sum(fast.saving(lean, speed) * (fast.saved - lean.saved) for lean, fast in pairs)

    def _offers(self, speed: Speed) -> Iterator[tuple[float, int, int, int]]:
        """Each raise of a level, with its saving. Equal calls rise together, and the last, which frees first, leads."""
        for index, call in enumerate(self.calls):
            saving = float("inf")
            for level in range(1, len(call.options)):
                # A poor step counts for as much as a good one beyond it, and none for more than the one before.
                saving = min(saving, max(each.saving(call.options[level - 1], speed) for each in call.options[level:]))
                yield saving, -level, index, level


class _Spare:
    """The bytes that each call has to spare, in a binary tree whose node n has the children 2n and 2n + 1."""

    def __init__(self, spare: Sequence[int]) -> None:
        self._first_leaf = size = 1 << len(spare).bit_length()
        # By node: what its calls have taken from later ones, and their least spare if no call before the node took any.
        self._taken = [0] * 2 * size
        self._least = [*[math.inf] * size, *spare, *[math.inf] * (size - len(spare))]
        for node in range(size - 1, 0, -1):
            self._join(node)

    def _join(self, node: int) -> None:
        left, right = 2 * node, 2 * node + 1
        self._taken[node] = self._taken[left] + self._taken[right]
        self._least[node] = min(self._least[left], self._least[right] - self._taken[left])

    def take(self, index: int, own: int, more: int) -> bool:
        """Takes `own` bytes from this call and `more` from each later one, if all can spare that."""
        leaf = self._first_leaf + index
        path = [leaf >> height for height in range(leaf.bit_length() - 1)]
        before = sum(self._taken[node - 1] for node in path if node % 2)
        taken, later = before + self._taken[leaf], math.inf
        for sibling in (node + 1 for node in path if not node % 2):
            taken, later = taken + self._taken[sibling], min(later, self._least[sibling] - taken)
        if own > self._least[leaf] - before or more > later:
            return False
        self._least[leaf] -= own
        self._taken[leaf] += more
        for node in path:
            self._join(node // 2)
        return True


def pass_seconds(calls: Sequence[Call], speed: Speed) -> tuple[float, float]:
    """What forward and backward take, with nothing recomputed."""
    fastest = [call.options[-1] for call in calls]
    seconds, flops = sum(each.seconds(speed) for each in fastest), sum(each.flops for each in fastest)
    share = sum(each.forward_flops for each in fastest) / flops if flops else 1 / 3
    return seconds * share, seconds * (1 - share)
