"""Simulates the time of one step: a device that computes, and a link that carries one collective at a time.

It is pure, and follows the runtime's rules bucket by bucket. Here each gather starts one bucket ahead:

    device           | A |      | B | B' |     | A' |              | update |
    link    | gather A | gather B | gather A | reduce B | reduce A |
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .calls import PARKING_SHARE
from .link import Link
from .memory import MemoryModel, MemoryPlan
from .speed import Speed

_UPDATE_BYTES = 30  # that Adam's kernel reads and writes for each weight
_WIDENED_BYTES = 6  # more for each gradient element that is summed in fp32
_MOST_SIMULATED = 4  # micro-batches; the others are like the last but one


@dataclass(frozen=True)
class Job:
    """What a step costs, whatever the plan."""

    model: MemoryModel
    speed: Speed
    link: Link  # inside a replica
    far_link: Link  # between replicas
    forward: float  # seconds of a micro-batch
    backward: float  # the same, with nothing recomputed
    reads: Sequence[int]  # by bucket, its gathers in a micro-batch at stage 3: 2 if backward needs it too
    micro_batches: int = 1
    no_sync: bool = False  # around all but the last
    spare_host: int = 0  # as in Costs

    @functools.cached_property
    def order(self) -> list[int]:
        """The buckets, as forward uses them."""
        buckets = self.model.layout.buckets
        return sorted(range(len(buckets)), key=lambda index: min(buckets[index].slots))

    @functools.cached_property
    def shares(self) -> list[float]:
        """Each bucket's share of the arithmetic. One that backward doesn't read, such as an embedding, has none."""
        buckets, sharded = self.model.layout.buckets, self.model.config.shards_weights
        is_idle = [sharded and reads < 2 and index != self.order[-1] for index, reads in enumerate(self.reads)]
        sizes = [0 if idle else bucket.numel for bucket, idle in zip(buckets, is_idle, strict=True)]
        total = sum(sizes)
        return [size / total for size in sizes]

    @functools.cached_property
    def handover(self) -> float:
        """Seconds for which a collective waits until a kernel makes room for it."""
        matrices = sum(len(slot.spec.size) > 1 for slot in self.model.layout.slots)
        return self.speed.handover * self.forward / max(matrices, 1)

    def gathered_early(self, plan: MemoryPlan) -> frozenset[int]:
        """The resident buckets that forward starts with. Later ones would hold up the gathers before theirs."""
        return frozenset(itertools.takewhile(plan.resident.__contains__, filter(self.reads.__getitem__, self.order)))


class Times(NamedTuple):
    """Seconds of a step."""

    step: float
    link: float  # for which that is busy
    for_gathers: float  # for which the device waits, like the next two
    for_reductions: float
    for_host: float  # copies to and from it

    @property
    def compute(self) -> float:
        return self.step - self.for_gathers - self.for_reductions - self.for_host

    @property
    def limit(self) -> str:
        """What the step waits for most, if that takes a tenth of it."""
        waits = {"all-gathers": self.for_gathers, "reductions": self.for_reductions, "offloading": self.for_host}
        name = max(waits, key=waits.__getitem__)
        return name if sum(waits.values()) > self.step / 10 else "compute"


def simulate(job: Job, plan: MemoryPlan, recomputing: float = 0) -> Times:
    """The times of a steady step. `recomputing` is what each backward takes longer, in seconds."""
    step, count = _Step(job, plan, job.backward + recomputing), min(job.micro_batches, _MOST_SIMULATED)
    step.update()  # that of the step before, since gathers may start in it
    after = []
    for number in range(1, count + 1):
        step.forward()
        step.backward(syncs=number == count or not job.no_sync)
        after.append(step.times())
    step.finish_reductions()
    if not (more := job.micro_batches - count):
        return step.times()
    times = Times(*(end + more * (late - early) for end, early, late in zip(step.times(), *after[-3:-1], strict=True)))
    backlog = max(times.link - times.step, 0)  # a few micro-batches may end before the queue of reductions is full
    return times._replace(step=times.step + backlog, for_reductions=times.for_reductions + backlog)


class _Step:
    def __init__(self, job: Job, plan: MemoryPlan, backward_seconds: float) -> None:
        self._job, self._plan, self._backward_seconds = job, plan, backward_seconds
        self._layout, self._config = job.model.layout, job.model.config
        self._now = self._link_free = self._far_link_free = self._host_free = self._link_busy = 0.0
        self._waited = {"gathers": 0.0, "reductions": 0.0, "host": 0.0}
        self._resident: dict[int, float] = {}  # when each arrives, if it has been gathered since the update
        self._in_flight: deque[float] = deque()  # when each reduction ends
        self._summed = 0.0  # when the latest gradient reaches the host
        self._has_sum: set[int] = set()  # the buckets that have one there

    def times(self) -> Times:
        return Times(self._now, self._link_busy, *self._waited.values())

    def _compute(self, seconds: float) -> None:
        drag = self._job.speed.drag
        self._now += seconds + drag * min(seconds, max(self._link_free - self._now, 0) / (1 + drag))

    def _gather(self, index: int) -> float:
        """Queues a bucket's all-gather, behind the copy of its shard if that is on the host."""
        bucket, plan, ready = self._layout.buckets[index], self._plan, self._now
        if index in plan.hosted:
            nbytes = self._layout.shard_numel(index) * bucket.stored_dtype(index in plan.offloaded).itemsize
            ready = self._host_free = max(self._host_free, ready) + nbytes / self._job.speed.host_bytes
        return self._send(bucket.nbytes, self._layout.shards_of(index), ready)

    def _use_host(self, nbytes: float, beside: float = 0) -> None:
        """Has the device wait for bytes from or to the host, but for the seconds of work `beside` them."""
        self._wait(self._now + nbytes / self._job.speed.host_bytes - beside, "host")

    def _send(self, nbytes: int, ranks: int, ready: float = 0) -> float:
        """Queues a collective, and gives the time at which it ends."""
        ready = max(ready, self._now)
        if not (seconds := self._job.link.seconds(nbytes, ranks)):
            return ready
        self._link_busy += seconds
        self._link_free = max(self._link_free, ready) + self._job.handover + seconds
        return self._link_free

    def _wait(self, until: float, kind: str) -> None:
        self._waited[kind] += max(until - self._now, 0)
        self._now = max(self._now, until)

    def forward(self) -> None:
        self._pass(self._job.order, self._job.forward, least_reads=1, after=lambda index: None)

    def backward(self, syncs: bool) -> None:
        self._pass(self._job.order[::-1], self._backward_seconds, 2, lambda index: self._reduce(index, syncs))
        if not self._plan.runs_on:
            self._receive(0)

    def _pass(self, order: list[int], seconds: float, least_reads: int, after: Callable[[int], None]) -> None:
        """Computes bucket by bucket, and prefetches as in csrc/compile/schedule/plan.h."""
        job, plan, buckets = self._job, self._plan, self._layout.buckets
        needs = [index for index in order if job.reads[index] >= least_reads and self._config.shards_weights]
        ahead = deque(index for index in needs if index not in self._resident)
        arrivals: dict[int, float] = {}  # of the gathers that have started, and aren't needed yet
        prefetched = 0  # their bytes; a resident bucket has its memory anyway
        has_plan = least_reads > 1  # a forward's starts with its first gather

        def start_next() -> int:
            index = ahead.popleft()
            arrivals[index] = self._gather(index)
            return 0 if index in plan.resident else buckets[index].nbytes

        for index in order:
            if ahead and ahead[0] == index:
                prefetched, has_plan = prefetched + start_next(), True
            if (arrival := arrivals.pop(index, None)) is not None and index not in plan.resident:
                prefetched -= buckets[index].nbytes
            while has_plan and ahead and prefetched < plan.prefetch_bytes:
                prefetched += start_next()
            if arrival is not None and index in plan.resident:
                self._resident[index] = arrival
            self._wait(arrival or self._resident.get(index, 0), "gathers")
            self._compute(seconds * job.shares[index])
            after(index)
        # A hosted bucket's copy queues behind activations that come back, and the device waits for both.
        hidden = 1 - len(plan.hosted) / len(buckets) if least_reads > 1 else 1
        self._use_host(plan.parked * (1 - hidden))
        self._use_host(plan.parked * hidden, beside=PARKING_SHARE * seconds)
        self._compute(plan.parked / job.speed.memory_bytes)

    def _reduce(self, index: int, syncs: bool) -> None:
        job, bucket, layout = self._job, self._layout.buckets[index], self._layout
        if not bucket.trainable:
            return
        is_held_back = job.no_sync and (index in self._plan.local or not self._config.shards_grads)
        if job.micro_batches > 1 and bucket.reduce_dtype.itemsize == 2:
            summed = bucket.numel * (1 + syncs) if is_held_back else 2 * layout.shard_numel(index)
            self._compute(summed * _WIDENED_BYTES / job.speed.memory_bytes)
        if is_held_back and not syncs:
            return
        if index in self._plan.hosted:
            self._sum_on_host(index)
        nbytes = bucket.numel * bucket.reduce_dtype.itemsize
        if not self._config.shards_state:
            return self._in_flight.append(self._send(2 * nbytes, layout.replicas))
        self._in_flight.append(ends := self._send(nbytes, layout.shards_of(index)))
        if syncs and (merge := job.far_link.seconds(2 * nbytes / layout.shards_of(index), layout.replicas)):
            self._far_link_free = max(self._far_link_free, ends) + merge
        if self._config.shards_grads:
            self._receive(self._plan.in_flight)

    def _sum_on_host(self, index: int) -> None:
        """Queues a gradient's way to the host. An earlier sum comes from there first, as the weights do."""
        self._wait(self._summed, "host")
        seconds = self._layout.shard_numel(index) * self._gradient_itemsize(index) / self._job.speed.host_bytes
        self._summed = self._now + seconds
        if index in self._has_sum:
            self._host_free = max(self._host_free, self._now) + seconds
            self._summed = self._host_free + seconds
        self._has_sum.add(index)

    def _gradient_itemsize(self, index: int) -> int:
        bucket = self._layout.buckets[index]
        return (bucket.master_dtype if self._job.micro_batches > 1 else bucket.dtype).itemsize

    def _receive(self, most_in_flight: int) -> None:
        while len(self._in_flight) > most_in_flight:
            self._wait(self._in_flight.popleft(), "reductions")

    def finish_reductions(self) -> None:
        self._receive(0)
        self._wait(self._far_link_free, "reductions")
        self._wait(self._summed, "host")

    def update(self) -> None:
        job, layout, early = self._job, self._layout, self._job.gathered_early(self._plan)
        # Frozen weights don't change, so resident ones are still there.
        self._resident = {index: 0 for index in self._plan.resident if not layout.buckets[index].trainable}
        for index in (index for index in job.order if layout.buckets[index].trainable):
            if index in self._plan.offloaded:  # it comes and goes at the same time
                self._use_host(job.model.offloaded_bytes(index))
            if index in self._plan.hosted:  # clipping reads the gradient too
                self._use_host(2 * layout.shard_numel(index) * self._gradient_itemsize(index))
            self._compute(layout.shard_numel(index) * _UPDATE_BYTES / job.speed.memory_bytes)
            if index in early or not self._config.shards_weights:
                self._resident[index] = self._gather(index)
        if not self._config.shards_weights:
            self._wait(self._link_free, "gathers")
