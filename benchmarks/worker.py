"""One rank of one contender. The driver starts it and calls the methods of `Rank` through a pipe."""

import collections
import gc
import itertools
import json
import os
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean
from typing import Any

import link
import models
import torch
import torch.distributed as dist
from contenders import CONTENDERS
from settings import Job
from traces import between_marks, gpu_times, kernel_table

MIB = 2**20


class Rank:
    emulator: link.Emulator | None = None
    traffic = link.Traffic()  # of the last step that launched any, which a replayed one doesn't

    def load(self, job: Job, rank: int, store: str) -> None:
        """Takes the job and imports what it needs, without touching the GPU."""
        self.job, self.setting, self.rank, self.store = job, job.setting, rank, store
        self.cuda = job.setting.device == "cuda"
        torch.compile(torch.sin)  # imports the compiler before the clock starts
        if (stub := f"stub-{job.setting.model}") in models.SHAPES:
            with torch.device("meta"):
                models.construct(stub)

    def join(self) -> None:
        if self.cuda:
            torch.cuda.set_device(0)
        if not dist.is_initialized():
            join_group(self.job, self.rank, self.store)
        if self.setting.link and not self.emulator:
            self.emulator = link.Emulator(self.setting.link, self.setting.device)

    def build(self, name: str) -> models.Model:
        with torch.device(self.setting.device):
            model, self.batch = models.build(name, self.setting.tokens, self.rank)
        return model

    def rehearse(self) -> dict[str, float]:
        """Compiles the blocks by training a stub of the model, and frees that. Only under a fake group."""
        self.join()
        options = {key: value for key, value in self.job.options.items() if key != "capture"}
        brief = replace(self.setting, micro_batches=min(self.setting.micro_batches, 2))
        try:
            trainer = CONTENDERS[self.job.kind].build(self.build(f"stub-{brief.model}"), brief, **options)
            for _ in range(2):
                for left in reversed(range(brief.micro_batches)):
                    trainer.backward(self.batch, left == 0)
                trainer.update()
        except Exception:  # such as a lack of memory, which the others share for now
            traceback.print_exc()
        trainer = None
        if self.emulator:
            self.emulator.drain()
        self.synchronize()
        for _ in range(2):  # finalizers free more
            gc.collect()
        if "deepcompile" in sys.modules:  # it would keep the link as it measured it on a shared GPU
            dist.destroy_process_group()
        torch._dynamo.pgo.reset_code_state()  # or the real vocabulary would count as a dynamic size
        torch.cuda.empty_cache()
        if self.cuda:
            torch._C._host_emptyCache()
        return {"left_by_stub_mib": self.held_mib()}

    def room(self) -> dict[str, float]:
        """The bytes that this process could have, beside the others' CUDA contexts."""
        return {"room": torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() if self.cuda else float("inf")}

    def start(self, memory_cap: float | None) -> dict[str, Any]:
        """Builds the contender and warms it up."""
        self.join()
        if self.cuda and memory_cap:
            torch.cuda.set_per_process_memory_fraction(min(1.0, memory_cap / torch.cuda.mem_get_info()[1]))
        if self.cuda:
            torch.cuda.reset_peak_memory_stats()
        model = self.build(self.setting.model)
        self.synchronize()

        began = time.perf_counter()
        self.trainer = CONTENDERS[self.job.kind].build(model, self.setting, **self.job.options)
        self.synchronize()
        losses, set_up, seconds = [], time.perf_counter() - began, []
        for number in range(1, 2 if self.setting.is_slow else self.trainer.warm_up_steps + 1):
            began = time.perf_counter()
            self.step()
            self.synchronize()
            seconds.append(time.perf_counter() - began)
            losses.append(self.loss.item())
            print(f"step {number}: {seconds[-1]:.3f} s, loss {losses[-1]:.4f}, peak {self.peak_mib():,.0f} MiB")
            if number == 1:
                gc.collect()
                torch.cuda.empty_cache()  # leave what set-up reserved to the other contenders
        gc.collect()  # or what compiling has left would bring on a full collection in a timed step
        result = {
            "set_up_s": set_up,
            "first_step_s": set_up + seconds[0],
            "warm_up_s": set_up + sum(seconds),
            "warm_up_ms": [1e3 * each for each in seconds],
            "warm_up_peak_mib": self.peak_mib(),
            "losses": losses[:3],
            **({} if self.job.checkout else optional(self.trainer.facts) or {}),
        }
        if self.cuda:
            torch.cuda.reset_peak_memory_stats()
        return result

    def time(self, steps: int) -> dict[str, Any]:
        self.synchronize()
        retries, marks = self.allocator_retries(), [self.mark()]
        began = time.perf_counter()
        for index in range(steps):
            self.step()
            if index == 0:
                host = time.perf_counter() - began  # later steps would be held up by a full launch queue
            marks.append(self.mark())
        self.synchronize()
        each_ms = [a.elapsed_time(b) if self.cuda else 1e3 * (b - a) for a, b in itertools.pairwise(marks)]
        # A step may leave the link at work for the next. The first after a pause would get that for nothing.
        steady_ms = each_ms[1:] if self.emulator else []
        if self.cuda and "deepcompile" in sys.modules:  # a peer would have to pin its activations anew
            torch._C._host_emptyCache()  # Inductor's tuning leaves pinned blocks that nothing uses
        return {
            "step_ms": mean(steady_ms) if steady_ms else (time.perf_counter() - began) / steps * 1e3,
            "each_ms": each_ms,
            "host_ms": host * 1e3,
            "peak_mib": self.peak_mib(),
            "reserved_mib": torch.cuda.max_memory_reserved() / MIB,
            "pinned_mib": torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) / MIB if self.cuda else 0,
            "idle_mib": self.held_mib(),
            "retries": self.allocator_retries() - retries,
            "loss": self.loss.item(),
            "collectives": self.traffic.collectives,
            "sent_gb": self.traffic.nbytes / 1e9,
            "wire_ms": self.traffic.seconds * 1e3,
        }

    def explain(self) -> dict[str, str]:
        print(text := optional(self.trainer.explain) or "")
        return {"explanation": text}

    def relink(self, changed: link.Link) -> dict[str, Any]:
        assert self.emulator
        self.emulator.link = changed
        return {}

    def time_collectives(self, sizes: list[int]) -> dict[str, list[float]]:
        """The ms that each kind takes, for whole tensors of these bytes: the median of three runs of four."""
        times = collections.defaultdict(list)
        for nbytes in sizes:
            whole = torch.zeros(nbytes // 2, dtype=torch.bfloat16, device=self.setting.device)
            shard = whole.chunk(self.setting.world_size)[0].clone()
            for kind, collective, tensors in [
                ("all-gather", dist.all_gather_into_tensor, (whole, shard)),
                ("reduce-scatter", dist.reduce_scatter_tensor, (shard, whole)),
                ("all-reduce", dist.all_reduce, (whole,)),
            ]:
                runs = []
                for _ in range(3):
                    self.synchronize()
                    began = time.perf_counter()
                    for _ in range(4):
                        collective(*tensors)
                    torch.get_device_module(self.setting.device).synchronize()
                    runs.append((time.perf_counter() - began) / 4 * 1e3)
                times[kind].append(sorted(runs)[1])
        return dict(times)

    def matmul_rate(self, steps: int) -> dict[str, float]:
        """The best that the device reaches on large square matrices."""
        width, dtype = (8192, torch.bfloat16) if self.cuda else (512, torch.float32)
        matrix, seconds = torch.randn(width, width, dtype=dtype, device=self.setting.device), []
        for _ in range(5):
            self.synchronize()
            began = time.perf_counter()
            for _ in range(steps):
                torch.mm(matrix, matrix)
            self.synchronize()
            seconds.append(time.perf_counter() - began)
        return {"flops_a_second": steps * 2 * width**3 / min(seconds)}

    def profile(self, steps: int, with_host: bool = True) -> dict[str, Any]:
        """Recording the host's operators slows it down, and so changes how long the GPU waits."""
        self.synchronize()
        activities = None if with_host or not self.cuda else [torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=activities) as self.profiler:
            if self.emulator and self.cuda:  # as in time(), the first step doesn't count
                self.step()
                torch.cuda._sleep(1)
            for _ in range(steps):
                self.step()
            if self.emulator and self.cuda:
                torch.cuda._sleep(1)
            self.synchronize()
        return {}

    def read_profile(self, steps: int, with_host: bool = True) -> dict[str, Any]:
        """Tables by kernel and by host op, and how long the link's kernels ran beside the others."""
        with tempfile.TemporaryDirectory() as folder:
            self.profiler.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_text(errors="replace"))["traceEvents"]
        events = between_marks(events)
        tables = [kernel_table(events)]
        if with_host:
            tables.append(self.profiler.key_averages().table("self_cpu_time_total", 45, max_name_column_width=80))
        times = {key: value / steps for key, value in gpu_times(events).items()}
        return {"tables": f"Totals over {steps} steps\n" + "\n".join(tables), **times}

    def step(self) -> None:
        for left in reversed(range(self.setting.micro_batches)):
            self.loss = self.trainer.backward(self.batch, left == 0).detach()
        self.trainer.update()
        if self.setting.reads_loss:
            self.loss.item()
        if self.emulator and self.emulator.traffic.collectives:
            self.traffic, self.emulator.traffic = self.emulator.traffic, link.Traffic()

    def mark(self) -> Any:
        """The moment at which the device gets here."""
        if not self.cuda:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def allocator_retries(self) -> int:
        """How often the allocator had to wait for the GPU and give its cache back."""
        return torch.cuda.memory_stats()["num_alloc_retries"] if self.cuda else 0

    def synchronize(self) -> None:
        if self.cuda:
            torch.cuda.synchronize()
        if self.setting.processes > 1:
            dist.barrier()

    def held_mib(self) -> float:
        if self.cuda:
            return torch.cuda.memory_allocated() / MIB
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / MIB

    def peak_mib(self) -> float:
        """Of tensors on a GPU; of the whole process, compiler included, on a CPU."""
        if self.cuda:
            return torch.cuda.max_memory_allocated() / MIB
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def join_group(job: Job, rank: int, store: str) -> None:
    backend, world_size = job.setting.backend, job.setting.world_size
    if backend == "fake":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
        return
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=world_size)


def optional(read: Callable[[], Any]) -> Any:
    """What it gives, or None with the error in the log. A timing is worth more than what is said about it."""
    try:
        return read()
    except Exception:
        return traceback.print_exc()


def serve(pipe: Connection) -> None:
    rank = Rank()
    warnings.filterwarnings("error", "a captured function runs plainly")  # or its row would pass for a replay's
    try:
        while True:
            name, *args = pipe.recv()
            method: Callable[..., object] = getattr(rank, name)
            if (reply := method(*args)) is not None:
                pipe.send(reply)
    except EOFError:  # the driver is gone
        pass
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}")
    os._exit(1)  # a group with a collective in flight would block a normal exit


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
