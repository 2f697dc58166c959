"""Check the emulated link against a real one: two NCCL ranks that share the GPU and talk over loopback.

    python benchmarks/link_check.py

It fits a latency to the real ranks' smallest all-gather and reduce-scatter, and a bandwidth to their largest. Then
rank 0 of 2 runs on a link with those figures. The other sizes, the all-reduce and a wire-bound step show the error.
The real ranks take turns on the GPU and compute twice as much there, which a real job's don't.
"""

import contextlib
import sys
from dataclasses import replace
from statistics import mean, median

import driver
from driver import Driver, Group, Row
from link import Level, Link
from settings import Job, Setting

SIZES = [2**10, 2**20, 2**23, 2**25, 2**27]
REAL = Setting("real", ("stage3", "fsdp2"), "nccl", 2, "medium", tokens=256, rounds=2, steps=2, compiler="eager")


def fit(times: Row, sizes: list[int]) -> Link:
    least, most = (mean(times[kind][place] for kind in ("all-gather", "reduce-scatter")) for place in (0, -1))
    return Link(Level(gb_per_s=sizes[-1] / 2 / max(most - least, most / 2) / 1e6, latency_us=1e3 * least))


def compared(name: str, real_ms: float, emulated_ms: float) -> Row:
    return {"contender": name, "real_ms": real_ms, "emulated_ms": emulated_ms, "off_by": emulated_ms / real_ms - 1}


def ask(bench: Driver, group: Group, method: str, *args: object) -> Row:
    reply = group.call(method, *args, deadline=bench.deadline(60))
    return sys.exit(f"{group.log.stem} failed") if reply is None else reply


def main() -> None:
    args = driver.parser(__doc__).parse_args()
    bench = Driver("link_check", args)
    real = bench.adjust(REAL)
    emulated = replace(real, name="emulated", backend="fake", link=Link(Level(100)))
    sizes = SIZES[:2] if args.smoke else SIZES
    columns = {"real_ms": ".3f", "emulated_ms": ".3f", "off_by": "+.1%"}
    with contextlib.ExitStack() as stack:
        jobs = [Job(setting, contender) for contender in real.contenders for setting in (real, emulated)]
        groups = bench.launch(jobs, stack)
        bench.build_kernels(jobs)
        for group in groups:
            group.send("start", None)
        driver.collect(groups, bench.deadline(args.timeout))
        pairs = [pair for pair in zip(groups[::2], groups[1::2], strict=True) if not any(each.failed for each in pair)]
        if not pairs:
            sys.exit("No contender ran both on the real ranks and on the emulated link.")

        measured = ask(bench, pairs[0][0], "time_collectives", sizes)
        link = fit(measured, sizes)
        print(f"The real link: {link.inside.gb_per_s:.2f} GB/s, {link.inside.latency_us:.0f} us", flush=True)
        for _, group in pairs:
            ask(bench, group, "relink", link)
        for kind, times in ask(bench, pairs[0][1], "time_collectives", sizes).items():
            names = [f"{kind} of {size // 1024:,} KiB" for size in sizes]
            bench.rows += map(compared, names, measured[kind], times)
        driver.print_table(bench.rows, columns)
        bench.save()

        for pair in pairs:
            rounds = [[ask(bench, group, "time", real.steps) for _ in range(real.rounds)] for group in pair]
            step_ms = (median(each["step_ms"] for each in replies) for replies in rounds)
            row = compared(f"a step of {pair[0].job.contender}", *step_ms) | {"wire_ms": rounds[1][-1]["wire_ms"]}
            bench.rows.append(row)
            driver.print_table([row], columns | {"wire_ms": ".3f"})
    bench.finish()


if __name__ == "__main__":
    main()
