"""Runs jobs side by side: all compile at once, each in its own processes, then take turns at being timed."""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from statistics import mean, median
from typing import Any

import link
import models
import torch
from contenders import CONTENDERS
from settings import Job, Setting

GIB = 2**30
CORES = len(os.sched_getaffinity(0))
Row = dict[str, Any]
OF_LAST_ROUND = "each_ms", "peak_mib", "reserved_mib", "retries", "loss", "collectives", "sent_gb", "wire_ms"
OF_LAST_ROUND += ("pinned_mib",)
COLUMNS = {
    "step_ms": ".1f",
    "x_floor": ".3f",
    "host_ms": ".1f",
    "compute_ms": ".1f",
    "copies_ms": ".1f",
    "of_matmul_rate": ".0%",
    "peak_mib": ",.0f",
    "reserved_mib": ",.0f",
    "first_step_s": ".1f",
    "third_loss": ".4f",
}


class Group:
    """The processes of one job. After a failure it holds the error, and its processes are gone."""

    def __init__(self, job: Job, folder: Path, compile_threads: int, cold: bool) -> None:
        self.job, self.cold = job, cold
        self.row: Row = {"contender": job.contender, "setting": asdict(job.setting), "rounds": []}
        self.processes: list[subprocess.Popen[bytes]] = []
        self.pipes: list[Connection] = []
        self.replies: dict[Connection, Row] = {}
        self.scratch = tempfile.TemporaryDirectory()
        label = re.sub(r"[^\w.-]", "_", f"{job.setting.name}-{job.contender}")
        self.log = folder / "logs" / f"{label}.log"
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("w") as log:
            for rank in range(job.setting.processes):
                ours, theirs = multiprocessing.Pipe()
                process = subprocess.Popen(
                    [sys.executable, "-u", Path(__file__).with_name("worker.py"), str(theirs.fileno())],
                    env=self.environment(rank, compile_threads),
                    pass_fds=[theirs.fileno()],
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                theirs.close()
                ours.send(("load", job, rank, f"{self.scratch.name}/store"))
                self.processes.append(process)
                self.pipes.append(ours)

    def environment(self, rank: int, compile_threads: int) -> dict[str, str]:
        setting = self.job.setting
        paths = os.pathsep.join(filter(None, [self.job.checkout, os.environ.get("PYTHONPATH")]))
        return {
            "TORCHINDUCTOR_COMPILE_THREADS": str(compile_threads),
            "OMP_NUM_THREADS": str(1 if setting.device == "cpu" else max(1, CORES // setting.processes)),
            **os.environ,
            **({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if self.job.expandable else {}),
            "PYTHONPATH": paths,
            **dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"] * self.cold, self.scratch.name),
            "RANK": str(rank),
            "LOCAL_RANK": "0",
            "WORLD_SIZE": str(setting.world_size),
            "MASTER_ADDR": "127.0.0.1",  # DeepSpeed may ask for it, though the group exists by then
            "GLOO_SOCKET_IFNAME": "lo",
            # NCCL lets two ranks share a GPU if it takes them for two hosts.
            "NCCL_HOSTID": f"rank{rank}",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            **self.job.env,
        }

    @property
    def failed(self) -> bool:
        return "error" in self.row

    def unanswered(self) -> list[Connection]:
        return [] if self.failed else [pipe for pipe in self.pipes if pipe not in self.replies]

    def receive(self, pipe: Connection) -> None:
        try:
            reply = pipe.recv()
        except (EOFError, OSError):
            reply = "a process died"
        if isinstance(reply, str):
            self.fail(reply)
        else:
            self.replies[pipe] = reply

    def send(self, method: str, *args: Any) -> None:
        self.replies.clear()
        for pipe in self.unanswered():
            with contextlib.suppress(OSError):  # a dead process shows when its reply is read
                pipe.send((method, *args))

    def call(self, method: str, *args: Any, deadline: float) -> Row | None:
        """Rank 0's reply, once all ranks have answered."""
        self.send(method, *args)
        collect([self], deadline)
        return None if self.failed else self.replies[self.pipes[0]]

    def fail(self, error: str) -> None:
        self.row["error"] = error
        self.close()
        tail = "".join(self.log.read_text(errors="replace").splitlines(keepends=True)[-12:])[-1200:]
        print(f"{self.job.contender} failed: {error[:300]}\nThe end of {self.log}:\n{tail}", flush=True)

    def close(self) -> None:
        while self.processes:
            process = self.processes.pop()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self.scratch.cleanup()


def collect(groups: list[Group], deadline: float) -> None:
    while owners := {pipe: group for group in groups for pipe in group.unanswered()}:
        ready = wait(list(owners), timeout=max(0.0, deadline - time.monotonic()))
        if ready:
            pipe: Any = ready[0]
            owners[pipe].receive(pipe)
        else:
            next(iter(owners.values())).fail("no answer in time: see --timeout and --time-limit")


def expected_bytes(job: Job) -> float:
    setting, contender, shape = job.setting, CONTENDERS[job.kind], models.SHAPES[job.setting.model]
    per_parameter = contender.replicated_bytes + contender.sharded_bytes / setting.world_size
    per_token = 2 * shape.layers * (8 * shape.width + 2 * shape.feed_forward) + 6 * shape.vocabulary
    tensors = per_parameter * models.count_parameters(setting.model) + per_token * setting.tokens
    return setting.processes * (tensors + 0.9 * GIB)  # the rest is CUDA's context


class Driver:
    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.args, self.path = args, args.out / f"{name}.json"
        self.end = time.monotonic() + args.time_limit
        self.rows: list[Row] = []
        gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
        self.room = args.room * GIB if args.room else 0.93 * gpu.total_memory if gpu else float("inf")
        self.machine = {"torch": torch.__version__, "gpu": gpu.name if gpu else None, "cores": CORES}
        print(self.machine, flush=True)

    def adjust(self, setting: Setting) -> Setting:
        """The setting with the command line's changes."""
        if self.args.smoke:
            backend = setting.backend.replace("nccl", "gloo")
            model = f"tiny-{setting.model}" if f"tiny-{setting.model}" in models.SHAPES else "tiny"
            setting = replace(setting, backend=backend, model=model, tokens=64, device="cpu")
            setting = replace(setting, rounds=2, steps=1, compiler="eager")
        if setting.device == "cuda" and not self.machine["gpu"]:
            sys.exit(f"{setting.name} needs a GPU. Without one, choose the setting gloo2, or pass --smoke.")
        changes = {key: getattr(self.args, key) for key in ("contenders", "tokens", "rounds", "steps")}
        return replace(setting, **{key: value for key, value in changes.items() if value})

    def run(self, jobs: Sequence[Job]) -> None:
        """Measure the jobs in as few waves as fit on the GPU. The floor takes part in every wave."""
        for package in {CONTENDERS[job.kind].package for job in jobs}:
            if not importlib.util.find_spec(package):
                print(f"{package} is not installed: its contenders are left out.")
                jobs = [job for job in jobs if CONTENDERS[job.kind].package != package]
        waiting = [job for job in jobs if job.kind != "floor"] or list(jobs)
        floors = [job for job in jobs if job not in waiting]
        retried: list[Job] = []
        while waiting and time.monotonic() < self.end:
            wave = self.next_wave(floors, waiting)
            measured = self.run_wave(wave)
            for job, row in zip(wave, measured, strict=True):
                crowded_out = "out of memory" in row.get("error", "")
                if crowded_out and job not in floors + retried:
                    retried.append(job)
                    waiting.append(job)
                else:
                    self.rows.append(row)
            print_table(measured, COLUMNS)
            self.save()
        if waiting:
            self.give_up(waiting)

    def next_wave(self, floors: list[Job], waiting: list[Job]) -> list[Job]:
        wave = [*floors, waiting.pop(0)]
        for job in list(waiting):
            if job.setting.device == "cpu" or sum(map(expected_bytes, [*wave, job])) <= self.room:
                wave.append(job)
                waiting.remove(job)
        return wave

    def launch(self, jobs: Sequence[Job], stack: contextlib.ExitStack) -> list[Group]:
        """Starts the jobs' processes, which import what they need and then wait. They end with the stack."""
        compile_threads = max(1, CORES // sum(job.setting.processes for job in jobs))
        starting = (Group(job, self.args.out, compile_threads, self.args.cold) for job in jobs)
        return [stack.enter_context(contextlib.closing(group)) for group in starting]

    def run_in_turns(self, waves: list[list[Job]], columns: dict[str, str]) -> None:
        """Measures jobs that each need the whole GPU.

        A wave compiles at once on stubs of its model, and then takes turns. Meanwhile the next one imports. Only one
        wave is on the GPU, since even an idle process holds half a GiB there.
        """
        with contextlib.ExitStack() as stack:
            coming = self.launch(waves[0], stack)
            self.build_kernels([job for wave in waves for job in wave])
            for index, wave in enumerate(waves):
                if time.monotonic() >= self.end:
                    self.give_up(wave)
                    continue
                groups, coming = coming, self.launch(waves[index + 1], stack) if waves[index + 1 :] else []
                room = self.rehearse(groups)
                for group in groups:
                    print_table(self.take_turn(group, min(room, group.job.memory_cap or room)), columns)
        timed = [row for row in self.rows if "setting" in row]
        for name in dict.fromkeys(row["setting"]["name"] for row in timed):
            print(f"\n{name}:")
            print_table([row for row in timed if row["setting"]["name"] == name], columns)

    def build_kernels(self, jobs: Sequence[Job]) -> None:
        """Once for all workers, while they import."""
        if any(job.setting.link and job.setting.device == "cuda" for job in jobs):
            link.build_kernel()
        if any(job.is_ours and not job.checkout for job in jobs):
            from deepcompile._torch import build

            build.load()

    def rehearse(self, groups: list[Group]) -> float:
        """Has all compile, and gives the bytes of GPU memory that each can then have."""
        print(f"\n{groups[0].job.setting.name}: compiling", *(group.job.contender for group in groups), flush=True)
        began = time.monotonic()
        for group in groups:
            group.send("rehearse")
        collect(groups, self.deadline(self.args.timeout))
        print(f"compiled in {time.monotonic() - began:.0f} s", flush=True)
        rooms = []
        for group in groups:
            group.row |= {} if group.failed else group.replies[group.pipes[0]]
            if reply := group.call("room", deadline=self.deadline(10)):
                rooms.append(reply["room"])
        return min(rooms, default=float("inf")) - 0.25 * GIB  # for kernels and libraries that load later

    def take_turn(self, group: Group, memory_cap: float) -> list[Row]:
        """Builds, warms up, times and profiles one job, and ends its process, which frees the GPU."""
        began, job, row = time.monotonic(), group.job, group.row
        row |= group.call("start", memory_cap, deadline=self.deadline(self.args.timeout)) or {}
        row |= {"rounds": self.time_rounds(group), "cap_gib": memory_cap / GIB}
        row |= group.call("explain", deadline=self.deadline(30)) or {}
        rows = [row]
        if self.args.profile or (job.is_ours and not job.setting.is_slow):
            group.call("profile", 1, self.args.profile, deadline=self.deadline(120))
            row |= group.call("read_profile", 1, self.args.profile, deadline=self.deadline(60)) or {}
        for setting in job.also_in:
            group.call("relink", setting.link, deadline=self.deadline(10))
            if rounds := self.time_rounds(group):
                rows.append({"contender": job.contender, "setting": asdict(setting), "rounds": rounds})
        group.close()
        row["turn_s"] = time.monotonic() - began
        with self.path.with_suffix(".log").open("a") as file:
            log = group.log.read_text(errors="replace")
            print(f"=== {group.log.stem}", log, row.pop("tables", ""), sep="\n", file=file)
        self.rows += summarize(rows)
        self.save()
        return rows

    def time_rounds(self, group: Group) -> list[Row]:
        setting = group.job.setting
        replies = (group.call("time", setting.steps, deadline=self.deadline(120)) for _ in range(setting.rounds))
        return [reply for reply in replies if reply]

    def give_up(self, jobs: Sequence[Job]) -> None:
        print("No time was left for:", *(job.contender for job in jobs))
        self.rows += [{"contender": job.contender, "error": "no time left"} for job in jobs]
        self.save()

    def run_wave(self, jobs: list[Job]) -> list[Row]:
        print(f"\n{jobs[0].setting.name}: compiling", *(job.contender for job in jobs), flush=True)
        with contextlib.ExitStack() as stack:
            groups = self.launch(jobs, stack)
            for group in groups:
                group.send("start", None)
            collect(groups, self.deadline(self.args.timeout))
            for group in groups:
                if not group.failed:
                    group.row |= group.replies[group.pipes[0]]
                    group.row["third_loss"] = mean(reply["losses"][2] for reply in group.replies.values())
            for turn in range(jobs[0].setting.rounds):
                # A GPU slows down as it warms, so nobody always runs first.
                for group in random.Random(turn).sample(groups, len(groups)):
                    if reply := group.call("time", group.job.setting.steps, deadline=self.deadline(60)):
                        group.row["rounds"].append(reply)
            self.compare_with_matmuls([group for group in groups if not group.failed])
            if self.args.profile:
                self.profile(groups)
        return summarize([group.row for group in groups])

    def compare_with_matmuls(self, groups: list[Group]) -> None:
        if groups and (reply := groups[0].call("matmul_rate", 20, deadline=self.deadline(60))):
            setting = groups[0].job.setting
            flops = models.matmul_flops(setting.model, setting.tokens * setting.micro_batches)
            for group in groups:
                group.row["matmul_ms"] = 1e3 * flops / reply["flops_a_second"]

    def profile(self, groups: list[Group]) -> None:
        for group in groups:
            group.call("profile", group.job.profiled_steps, deadline=self.deadline(60))
        for group in groups:  # reading is slow and needs no GPU, so all do it at once
            group.send("read_profile", group.job.profiled_steps)
        collect(groups, self.deadline(120))
        with (self.args.out / f"{self.path.stem}-profiles.txt").open("a") as file:
            for group in groups:
                if not group.failed:
                    group.row |= group.replies[group.pipes[0]]
                    print(f"=== {group.log.stem}", group.row.pop("tables"), sep="\n", file=file)

    def deadline(self, seconds: float) -> float:
        return min(self.end, time.monotonic() + seconds)

    def save(self) -> None:
        self.path.write_text(json.dumps({"machine": self.machine, "rows": self.rows}, indent=1))

    def finish(self) -> None:
        self.save()
        failures = [row["contender"] for row in self.rows if "error" in row]
        print(f"\nWrote {self.path}")
        sys.exit(f"Failed: {' '.join(failures)}" if failures else 0)


def summarize(rows: list[Row]) -> list[Row]:
    timed = [row for row in rows if row["rounds"]]
    for row in timed:
        row["step_ms"] = median(result["step_ms"] for result in row["rounds"])
        row["host_ms"] = median(result["host_ms"] for result in row["rounds"])
        row |= {key: row["rounds"][-1][key] for key in OF_LAST_ROUND}
        if "matmul_ms" in row:
            row["of_matmul_rate"] = row["matmul_ms"] / row["step_ms"]
    if timed and timed[0]["contender"] == "floor":
        for row in timed:
            row["x_floor"] = row["step_ms"] / timed[0]["step_ms"]
    return rows


def cell(value: Any, spec: str) -> str:
    """A list shows its first few values."""
    return "/".join(format(each, spec) for each in (value[:4] if isinstance(value, list) else [value]))


def print_table(rows: list[Row], columns: dict[str, str]) -> None:
    lines = [["contender", *columns]]
    for row in rows:
        cells = [cell(row[key], spec) if key in row else "-" for key, spec in columns.items()]
        lines.append([row["contender"] + " (failed)" * ("error" in row), *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ", flush=True)


def contender(text: str) -> str:
    if text.partition(":")[0] not in CONTENDERS:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(CONTENDERS)}")
    return text


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = result.add_argument
    add("--contenders", nargs="+", type=contender, help=f"NAME[:KEY=VALUE,...], of {', '.join(CONTENDERS)}")
    add("--tokens", type=int, help="per rank and micro-batch")
    add("--rounds", type=int, help="turns that each contender takes")
    add("--steps", type=int, help="steps in a turn")
    add("--profile", action="store_true", help="also write each contender's torch.profiler tables")
    add("--cold", action="store_true", help="give each contender an empty compile cache of its own")
    add("--out", type=Path, default=Path("build/benchmarks"), help="folder for results (%(default)s)")
    add("--room", type=float, help="GiB of GPU memory that a wave may plan on (93%% of the GPU)")
    add("--timeout", type=float, default=300, help="seconds for a wave to compile and warm up (%(default)s)")
    add("--time-limit", type=float, default=float("inf"), help="seconds for the whole command")
    add("--smoke", action="store_true", help="only try the code: a tiny model on the CPU, without Inductor")
    return result
