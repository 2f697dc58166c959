"""How long a save stops training, and what kills do to background saves.

    python benchmarks/saves.py pause            one GPU rank, the large model with Adam
    python benchmarks/saves.py pause --smoke    the same code on a CPU
    python benchmarks/saves.py kills            gloo ranks

first_ms    the first save's pause_ms, which includes allocating its buffers
pause_ms    a step, a save and a step, less two steps. Copies that overlap forward and backward count as free
call_ms     from the call, with the device idle, until the weights may change
write_s     from the call to the commit
step_ms     the mean of the steps beside the writer; x_idle is that over the mean of the steps without one

Pauses are medians over saves whose writer skips the data, which keeps the run short. One more save is written in full.
dcp gets fp32 tensors of the same shapes as a ready dict, and pinned buffers that it reuses.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import models
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._state_dict_utils import _create_cpu_state_dict
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import deepcompile
from deepcompile._features.checkpoint import writer

# Takes whether to write the data. Returns the futures of the copy, unless that is over, and of the commit.
Save = Callable[[bool], tuple[Future | None, Future]]


class Job:
    def __init__(self, name: str, tokens: int, device: torch.device, stage: int) -> None:
        self.cuda = device.type == "cuda"
        with device:
            self.model, self.batch = models.build(name, tokens, dist.get_rank())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        dtype = torch.bfloat16 if self.cuda else None
        deepcompile.prepare(self.model, self.optimizer, zero_stage=stage, param_dtype=dtype)
        if self.cuda:
            deepcompile.compile_blocks(self.model)

    def step(self, copied: Future | None = None) -> None:
        self.model(*self.batch).backward()
        deepcompile.clip_grad_norm_(self.model, 1.0)
        if copied:
            copied.result()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def now_ms(self) -> float:
        if self.cuda:
            torch.cuda.synchronize()
        return time.perf_counter() * 1e3

    def step_ms(self, steps: int) -> float:
        began = self.now_ms()
        for _ in range(steps):
            self.step()
        return (self.now_ms() - began) / steps


class SkipsData(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
        done: torch.futures.Future = torch.futures.Future()
        done.set_result([])
        return done


def ours(job: Job, folder: Path) -> Save:
    write = writer._Files.write_shards

    def save(in_full: bool) -> tuple[None, Future]:
        writer._Files.write_shards = write if in_full else lambda files, _, *place: write(files, {}, *place)
        return None, deepcompile.save(folder, job.model, job.optimizer, background=True)

    return save


def theirs(job: Job, folder: Path, in_process: bool, overlapped: bool) -> Save:
    state = {
        f"{name}.{kind}": torch.randn(param.shape, device=param.device)
        for name, param in job.model.named_parameters()
        for kind in ("weight", "exp_avg", "exp_avg_sq")
    }
    if in_process and shutil.disk_usage("/dev/shm").free < sum(value.nbytes for value in state.values()):
        raise RuntimeError("/dev/shm is too small")
    if overlapped:
        stager: Any = DefaultStager(StagingOptions(job.cuda, in_process, True, job.cuda))
    else:  # its own cache is never shared, so each save would copy it again for the process
        stager = BlockingAsyncStager(cache_staged_state_dict=True)
        stager.state_dict_cache = _create_cpu_state_dict(state, pin_memory=job.cuda, share_memory=in_process)
    kind = AsyncCheckpointerType.PROCESS if in_process else AsyncCheckpointerType.THREAD
    options = {"process_group": dist.new_group(backend="gloo"), "async_checkpointer_type": kind, "async_stager": stager}

    def save(in_full: bool) -> tuple[Future | None, Future]:
        if overlapped and job.cuda:  # its stream doesn't wait for the step
            stager._staging_stream.wait_stream(torch.accelerator.current_stream())
        files = (dcp.FileSystemWriter if in_full else SkipsData)(folder, per_thread_copy_ahead=0)
        result = dcp.async_save(state, storage_writer=files, **options)
        return (result.staging_completion, result.upload_completion) if overlapped else (None, result)

    return save


def measure(job: Job, save: Save, repeats: int, in_full: bool) -> dict[str, float]:
    def pause_ms() -> float:
        idle, began = job.step_ms(2), job.now_ms()
        job.step()
        copied, committed = save(False)
        job.step(copied)
        took = job.now_ms() - began
        committed.result()
        return took - 2 * idle

    def call_ms() -> float:
        began = job.now_ms()
        copied, committed = save(False)
        if copied:
            copied.result()
        took = job.now_ms() - began
        committed.result()
        return took

    row = {"first_ms": pause_ms()}
    row |= {each.__name__: statistics.median(each() for _ in range(repeats)) for each in (pause_ms, call_ms)}
    if in_full:
        before, began = job.step_ms(4 * repeats), job.now_ms()
        copied, committed = save(True)
        job.step(copied)
        beside = [job.step_ms(repeats)]
        while not committed.done():
            beside.append(job.step_ms(repeats))
        committed.result()
        row |= {"write_s": (job.now_ms() - began) / 1e3, "step_ms": statistics.mean(beside)}
        row["x_idle"] = row["step_ms"] / statistics.mean([before, job.step_ms(4 * repeats)])
    return row


def pause(args: argparse.Namespace, folder: Path) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", NCCL_SOCKET_IFNAME="lo")  # dcp's process makes a group of its own
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    device = deepcompile.init_distributed("gloo" if args.smoke else "nccl")
    name = args.model or ("narrow" if args.smoke else "large")
    job = Job(name, models.SHAPES[name].context * (1 if args.smoke else 2), device, args.stage)
    job.step_ms(5)
    machine = torch.cuda.get_device_name() if job.cuda else "CPU"
    print(f"{machine}, torch {torch.__version__}, {name} at stage {args.stage}: {job.step_ms(10):.1f} ms a step")
    began = job.now_ms()
    deepcompile.save(folder / "checkpoint", job.model, job.optimizer)
    print(f"{'ours, blocking':26}pause_ms {job.now_ms() - began:,.2f}", flush=True)
    contenders = {
        "ours, background": lambda path: ours(job, path),
        "dcp, thread": lambda path: theirs(job, path, in_process=False, overlapped=False),
        "dcp, thread, overlapped": lambda path: theirs(job, path, in_process=False, overlapped=True),
        "dcp, process": lambda path: theirs(job, path, in_process=True, overlapped=False),
        "dcp, process, overlapped": lambda path: theirs(job, path, in_process=True, overlapped=True),
    }
    for label, build in contenders.items():
        shutil.rmtree(folder / "checkpoint", ignore_errors=True)
        try:
            if "overlapped" in label and torch.__version__ < "2.13":
                raise RuntimeError("this torch's DefaultStager can't be used twice")
            # The overlapped ones have the same writers as the others.
            row = measure(job, build(folder / "checkpoint"), args.repeats, in_full="overlapped" not in label)
        except RuntimeError as error:
            print(f"{label:26}not measured: {error}", flush=True)
        else:
            print(f"{label:26}{'   '.join(f'{key} {value:,.2f}' for key, value in row.items())}", flush=True)
    dist.destroy_process_group()


def digest(weights: dict[str, torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(value.numpy().tobytes() for _, value in sorted(weights.items()))).hexdigest()


def train_until_killed(folder: Path, name: str, trial: int, rank: int, world: int, events: Connection) -> None:
    """Resumes, and saves every other step. Reports each save before the call, and after its commit."""
    os.dup2(os.open(folder / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store{trial}"), world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(minutes=5))
    job = Job(name, models.SHAPES[name].context, torch.device("cpu"), stage=trial % 4)
    step = deepcompile.load(folder / "checkpoint", job.model, job.optimizer)[1] if trial else 0
    while True:
        job.step_ms(2)
        step += 2
        events.send(("asked", (trial, step), digest(deepcompile.full_state_dict(job.model))))
        future = deepcompile.save(folder / "checkpoint", job.model, job.optimizer, (trial, step), background=True)
        future.add_done_callback(lambda f, at=(trial, step): f.exception() or events.send(("committed", at, None)))


def kills(args: argparse.Namespace, folder: Path) -> None:
    name, choose = args.model or "narrow", random.Random(args.seed)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "torch._dynamo"])
    plain, asked, committed = models.construct(name), {}, (0, 0)
    lost = wrong = hung = in_flight = 0
    for trial in range(args.kills):
        world = choose.choice([2, 3])
        events, sender = context.Pipe(duplex=False)
        ranks = [
            context.Process(target=train_until_killed, args=(folder, name, trial, rank, world, sender))
            for rank in range(world)
        ]
        commits: dict[tuple[int, int], float] = {}
        try:
            for process in ranks:
                process.start()
            sender.close()
            while True:
                try:
                    kind, save, weights = events.recv()
                except EOFError:
                    break
                if kind == "asked":
                    asked[save] = weights
                elif save not in commits:
                    commits[save], committed = time.monotonic(), max(committed, save)
                    if len(commits) == 2:  # they are one cycle of saving apart, so this hits any moment of the next
                        first, second = commits.values()
                        time.sleep(choose.uniform(0, second - first))
                        for process in choose.choice([ranks, [choose.choice(ranks)]]):
                            process.kill()
                        for process in ranks:  # the others must end by themselves
                            process.join(60)
                            hung += process.is_alive()
                            process.kill()
        finally:
            for process in ranks:
                process.kill()
                process.join()
        if len(commits) < 2:
            raise SystemExit(f"The ranks ended before the kill:\n{(folder / 'rank0.log').read_text()}")
        found = deepcompile.load(folder / "checkpoint", plain, None)  # checks every file's checksum
        lost += found < committed
        wrong += digest(plain.state_dict()) != asked[found]
        in_flight += found < max(asked)
    print(f"{args.kills} kills, {in_flight} of them between a call and its commit.")
    print(f"Committed checkpoints lost: {lost}. With other weights than at the call: {wrong}. Ranks that hung: {hung}.")
    raise SystemExit(bool(lost or wrong or hung))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["pause", "kills"])
    parser.add_argument("--smoke", action="store_true", help="pause: a small model on the CPU")
    parser.add_argument("--model", choices=models.SHAPES)
    parser.add_argument("--stage", type=int, default=3, help="pause: the ZeRO stage")
    parser.add_argument("--repeats", type=int, default=5, help="pause: saves for each median")
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="on the disk to write to; the temporary folder by default")
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        {"pause": pause, "kills": kills}[args.mode](args, Path(folder))


if __name__ == "__main__":
    main()
