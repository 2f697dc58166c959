"""One rank of one contender. The driver starts it and calls the methods of `Rank` through a pipe."""

import gc
import json
import os
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import models
import torch
import torch.distributed as dist
from contenders import CONTENDERS, pause
from settings import Job
from torch import Tensor

MIB = 2**20


class Rank:
    def start(self, job: Job, rank: int, store: str) -> dict[str, Any]:
        """Build the contender and warm it up."""
        self.setting = setting = job.setting
        self.cuda = setting.device == "cuda"
        if self.cuda:
            torch.cuda.set_device(0)
        if self.cuda and job.memory_cap:
            torch.cuda.set_per_process_memory_fraction(job.memory_cap / torch.cuda.mem_get_info()[1])
        join_group(job, rank, store)
        with torch.device(setting.device):
            model, self.batch = models.build(setting.model, setting.tokens, rank)
        torch.compile(torch.sin)  # imports the compiler before the clock starts
        self.synchronize()

        began = time.perf_counter()
        self.trainer = CONTENDERS[job.kind].build(model, setting, **job.options)
        held, losses, finished = [self.held_mib()], [], []
        for _ in range(self.trainer.warm_up_steps):
            losses.append(self.backward().item())
            held.append(self.held_mib())
            self.trainer.update()
            self.synchronize()
            finished.append(time.perf_counter() - began)
            if len(finished) == 1:
                gc.collect()
                torch.cuda.empty_cache()  # leave what set-up reserved to the other contenders
        result = {
            "first_step_s": finished[0],
            "warm_up_s": finished[-1],
            "warm_up_peak_mib": self.peak_mib(),
            "held_mib": held[:3],  # after set-up, after the first backward and after the second
            "losses": losses[:3],
            **self.trainer.facts(),
        }
        if self.cuda:
            torch.cuda.reset_peak_memory_stats()
        return result

    def time(self, steps: int) -> dict[str, float]:
        self.synchronize()
        began = time.perf_counter()
        self.step()
        host = time.perf_counter() - began  # later steps would be held up by a full launch queue
        for _ in range(steps - 1):
            self.step()
        self.synchronize()
        return {
            "step_ms": (time.perf_counter() - began) / steps * 1e3,
            "host_ms": host * 1e3,
            "peak_mib": self.peak_mib(),
            "reserved_mib": torch.cuda.max_memory_reserved() / MIB,
            "idle_mib": self.held_mib(),
            "state_mib": self.state_mib(),
        }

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

    def profile(self, steps: int) -> dict[str, Any]:
        self.synchronize()
        with torch.profiler.profile() as self.profiler:
            for _ in range(steps):
                self.step()
            self.synchronize()
        return {}

    def read_profile(self, steps: int) -> dict[str, Any]:
        """Tables by kernel and by host op, and how long NCCL's kernels ran beside the others."""
        with tempfile.TemporaryDirectory() as folder:
            self.profiler.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_text(errors="replace"))["traceEvents"]
        kernels = [event for event in events if event.get("cat") == "kernel"]
        communication = busy_ms([kernel for kernel in kernels if "nccl" in kernel["name"].lower()]) / steps
        compute = busy_ms([kernel for kernel in kernels if "nccl" not in kernel["name"].lower()]) / steps
        orders = ["self_device_time_total"] * self.cuda + ["self_cpu_time_total"]
        averages = self.profiler.key_averages()
        tables = [averages.table(sort_by=order, row_limit=45, max_name_column_width=80) for order in orders]
        return {
            "tables": f"Totals over {steps} steps\n" + "\n".join(tables),
            "communication_ms": communication,
            "compute_ms": compute,
            "copies_ms": busy_ms([each for each in events if each.get("cat") in ("gpu_memcpy", "gpu_memset")]) / steps,
            "hidden_ms": communication + compute - busy_ms(kernels) / steps,
        }

    def backward(self) -> Tensor:
        for left in reversed(range(self.setting.micro_batches)):
            pause(self.setting)
            loss = self.trainer.backward(self.batch, left == 0)
        return loss

    def step(self) -> None:
        self.backward()
        pause(self.setting)
        self.trainer.update()

    def synchronize(self) -> None:
        if self.cuda:
            torch.cuda.synchronize()
        if self.setting.processes > 1:
            dist.barrier()

    def held_mib(self) -> float:
        if self.cuda:
            return torch.cuda.memory_allocated() / MIB
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / MIB

    def state_mib(self) -> float:
        """What this rank holds of optimizer.state, which has no master weights."""
        entries = [entry for optimizer in self.trainer.optimizers for entry in optimizer.state.values()]
        tensors = [value for entry in entries for value in entry.values() if isinstance(value, Tensor)]
        return sum((each.to_local() if hasattr(each, "to_local") else each).nbytes for each in tensors) / MIB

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
    if backend == "nccl" and job.options.get("offload"):  # FSDP2 then takes the norm on the CPU
        backend = "cuda:nccl,cpu:gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=world_size)


def busy_ms(kernels: list[dict[str, Any]]) -> float:
    """The time during which at least one of these trace events was running."""
    total, covered_until = 0.0, float("-inf")
    for start, end in sorted((kernel["ts"], kernel["ts"] + kernel["dur"]) for kernel in kernels):
        total += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total / 1e3


def serve(pipe: Connection) -> None:
    rank = Rank()
    warnings.filterwarnings("error", "a captured function runs plainly")  # or its row would pass for a replay's
    try:
        while True:
            name, *args = pipe.recv()
            method: Callable[..., object] = getattr(rank, name)
            pipe.send(method(*args))
    except EOFError:  # the driver is gone
        pass
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}")
    os._exit(1)  # a group with a collective in flight would block a normal exit


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
