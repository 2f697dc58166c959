"""Ranks that stay alive from test to test, since starting one costs more than most tests do."""

import contextlib
import datetime
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from deepcompile._zero.ranks.start import start_group

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "NVIDIA_TF32_OVERRIDE": "0",  # Accelerate switches TF32 on when it is given a compile backend
}
# Inductor's C++ kernels are most of the suite's time. Scalar ones without line tables build fastest, two at once.
QUICK_KERNELS = {
    "TORCHINDUCTOR_VEC_ISA_OK": "0",
    "AOT_INDUCTOR_ENABLE_LINE_TABLES": "0",
    "TORCHINDUCTOR_COMPILE_THREADS": "2",
    "TORCH_WARM_POOL": "0",
}
GRACE_SECONDS = 3  # for the other ranks, which may be waiting for the one that failed

_device = torch.device("cpu")


def device():
    """The device of the rank that calls it."""
    return _device


class RankError(Exception):
    """A rank raised, died or hung. The message holds its traceback."""


class Pool:
    def __init__(self, device, folder, timeout):
        self.device, self.folder, self.timeout = device, Path(folder), timeout
        self._workers = {}
        self._stores = {}  # worker -> (members, rendezvous file) of the group it is in
        self._groups_made = 0
        self._graphs = self._next_graphs = None
        # A forked process can't use CUDA once an import has probed for it.
        self._context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        self._context.set_forkserver_preload(["support.warm_up"])

    def run(self, function, /, *args, world=2, group=True, **kwargs):
        """Call `function(*args, **kwargs)` on `world` ranks and return their results, by rank.

        The default process group is the test's world, or absent with `group=False`. On a GPU, three
        ranks become two and six or more four. The function and its arguments travel by pickle, so no
        lambdas. A function that makes or destroys the default group itself needs `group=False`.
        """
        __tracebackhide__ = True
        members = tuple(range(world))
        if self.device == "cuda":  # NCCL is slow to start, so each world keeps processes of its own
            members = {1: (2,), 2: (0, 1), 3: (0, 1), 5: (7, 8, 9, 10, 11)}.get(world, (3, 4, 5, 6))
        store = self._store_for(members) if group else None
        job = pickle.dumps((function, args, kwargs))
        keep_graphs = self._next_graphs is not None and self._next_graphs == self._graphs
        self._graphs, self._next_graphs = self._next_graphs, None
        try:
            for rank, member in enumerate(members):
                self._stores[member] = (members, store)
                self._pipe(member).send((sys.path, store, rank, len(members), keep_graphs, job))
            return self._collect(members)
        except BaseException:
            self.restart()
            raise

    def expect(self, graphs):
        """Name the graphs of the next `run`. Dynamo is reset before it unless the last had the same name."""
        self._next_graphs = graphs

    def restart(self):
        """End the ranks; the next `run` gets new processes."""
        for process, pipe in self._workers.values():
            process.kill()
            process.join()
            pipe.close()
        self._workers.clear()
        self._stores.clear()

    def _store_for(self, members):
        known = {self._stores.get(member, (None, None)) for member in members}
        old_members, store = known.pop()
        if known or old_members != members or store is None:
            self._groups_made += 1
            store = self.folder / f"store{self._groups_made}"
        return store

    def _pipe(self, member):
        if member not in self._workers:
            ours, theirs = self._context.Pipe()
            args = (theirs, self.device, self.folder / f"stack{member}", self.timeout)
            process = self._context.Process(target=_serve, args=args)
            kernels = QUICK_KERNELS if self.device == "cpu" else {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
            # The fork server ignores sys.path, and would skip its preload in silence.
            own = {"NCCL_HOSTID": f"{os.getpid()}-{member}", "PYTHONPATH": os.pathsep.join(sys.path)}
            with _environment(ENVIRONMENT | kernels | own):
                process.start()
            theirs.close()
            self._workers[member] = process, ours
        return self._workers[member][1]

    def _collect(self, members):
        __tracebackhide__ = True
        pending = {self._workers[member][1]: rank for rank, member in enumerate(members)}
        results, failures = {}, []
        deadline = time.monotonic() + self.timeout
        while pending and (ready := wait(list(pending), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    outcome, value = pickle.loads(pipe.recv_bytes())
                except (EOFError, OSError):
                    outcome, value = "died", self._stack(members[rank])
                if outcome == "returned":
                    results[rank] = value
                else:
                    failures.append((rank, outcome, value))
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if not failures:
            failures = [(rank, "hung", self._stack(members[rank])) for rank in pending.values()]
        if not failures:
            return [results[rank] for rank in range(len(members))]
        rank, outcome, text = failures[0]
        if outcome == "skipped":
            pytest.skip(text)
        headline, _, details = text.partition("\n")
        lines = [f"rank {rank} {outcome}: {headline}", details]
        for rank, outcome, text in failures[1:]:
            lines.append(f"rank {rank} {outcome}: " + (text if outcome == "hung" else text.split("\n")[0]))
        raise RankError("\n".join(lines))

    def _stack(self, member):
        process = self._workers[member][0]
        process.join(0.2)
        if process.is_alive():
            os.kill(process.pid, signal.SIGUSR1)
            process.join(0.5)
        path = self.folder / f"stack{member}"
        lines = path.read_text().splitlines() if path.exists() else []
        return "\n".join([f"exit code {process.exitcode}", *lines[:20]])


@contextlib.contextmanager
def _environment(values):
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _describe(error):
    frames = traceback.extract_tb(error.__traceback__)[1:]
    ours = [frame for frame in frames[:-2] if "site-packages" not in frame.filename] + frames[-2:]
    lines = [f"  {'/'.join(Path(f.filename).parts[-2:])}:{f.lineno} {f.name}: {f.line}" for f in ours[-12:]]
    return "\n".join([f"{type(error).__name__}: {str(error)[:1500]}", *lines])


def _serve(pipe, device_type, stack_path, timeout):
    global _device
    stack = stack_path.open("w")
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
    torch.set_num_threads(1)
    if device_type == "cuda":
        _device = torch.device("cuda", 0)
        torch.cuda.set_device(_device)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # or a test would go on uncompiled, and pass
    # Dynamo times each graph's guards for its logs, after flushing the CPU's caches.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    gc.freeze()
    gc.set_threshold(50_000)  # tracing makes little garbage, and many objects
    joined = None
    while True:
        try:
            sys.path[:], store, rank, world, keep_graphs, job = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            if dist.is_initialized() and (store is None or store != joined):
                dist.destroy_process_group()
            if store is not None and not dist.is_initialized():
                patience = datetime.timedelta(seconds=timeout)
                start_group(_device, dist.FileStore(str(store), world), rank, world, patience)
            joined = store
            if not keep_graphs:
                torch.compiler.reset()
                gc.collect()
                gc.freeze()  # or every later collection walks all that torch has imported and cached
            function, args, kwargs = pickle.loads(job)
            torch.manual_seed(0)
            launcher = {"RANK": str(rank), "WORLD_SIZE": str(world), "LOCAL_RANK": "0"}
            with _environment(launcher if store else {}):
                reply = pickle.dumps(("returned", function(*args, **kwargs)))
            gc.collect()
        except pytest.skip.Exception as skip:
            reply = pickle.dumps(("skipped", str(skip)))
        except BaseException as error:
            reply = pickle.dumps(("raised", _describe(error)))
        pipe.send_bytes(reply)


# CPython maps and unmaps its stack in blocks of 16 KiB, which tracing crosses all the time. A frame this large gets one
# block with room for all the calls inside it, and saves a seventh of their time.
_serve.__code__ = _serve.__code__.replace(co_stacksize=2**17)
