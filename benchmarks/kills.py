"""Kills gloo ranks at random moments while they save in the background, and checks what then loads.

python benchmarks/kills.py --kills 180
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import tempfile
import time
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import models
import torch
import torch.distributed as dist

import deepcompile

TIMEOUT = 60  # seconds, of the group. Gloo may miss a death in the middle of a message, and then waits so long.


def digest(weights: dict[str, torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(value.numpy().tobytes() for _, value in sorted(weights.items()))).hexdigest()


def train_until_killed(folder: Path, name: str, trial: int, rank: int, world: int, events: Connection) -> None:
    """Resumes, and saves every other step. Reports each save before the call, and after its commit."""
    os.dup2(os.open(folder / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store{trial}"), world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=TIMEOUT))
    model, batch = models.build(name, models.SHAPES[name].context, rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    deepcompile.prepare(model, optimizer, zero_stage=trial % 4)
    step = deepcompile.load(folder / "checkpoint", model, optimizer)[1] if trial else 0
    while True:
        for _ in range(2):
            model(*batch).backward()
            deepcompile.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        step += 2
        events.send(("asked", (trial, step), digest(deepcompile.full_state_dict(model))))
        future = deepcompile.save(folder / "checkpoint", model, optimizer, (trial, step), background=True)
        future.add_done_callback(lambda f, at=(trial, step): f.exception() or events.send(("committed", at, None)))


def kills(args: argparse.Namespace, folder: Path) -> None:
    name, choose = args.model, random.Random(args.seed)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "torch._dynamo"])
    plain, asked, committed = models.construct(name), {}, (0, 0)
    lost = wrong = hung = late = in_flight = 0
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
                            process.join(TIMEOUT / 2)
                            late += process.is_alive()
                            process.join(TIMEOUT)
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
    print(f"Committed checkpoints lost: {lost}. With other weights than at the call: {wrong}.")
    print(f"Ranks that waited for the group's timeout: {late}, of which {hung} hung beyond it.")
    raise SystemExit(bool(lost or wrong or hung))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=models.SHAPES, default="narrow")
    parser.add_argument("--kills", type=int, default=180)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="on the disk to write to; the temporary folder by default")
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        kills(args, Path(folder))


if __name__ == "__main__":
    main()
