"""Time zero_stage="auto" beside hand-picked stages and FSDP2, as rank 0 of a job on an emulated link (see link.py).

    python benchmarks/wire.py slow 70b
    python benchmarks/wire.py short --contenders auto fsdp2:keep=0.5,prefetch=2 --link 10 45 400
    python benchmarks/wire.py slow full --contenders auto stage3:checkout=../older-checkout
    python benchmarks/wire.py experts --link 360 45
    python benchmarks/wire.py moe lora --smoke

A contender's options are prepare()'s, or those of fsdp2() in contenders.py. Any also takes expandable=True, for the
CUDA allocator. Beside the results lies a log with each contender's output, explanation and longest kernels.

step_ms      the median over rounds, each the mean of its steps but the first; each_ms has the last round's steps
warm_up_ms   the steps before those; the first compiles the head and the loss
sent_gb      what this rank sends in a step, and wire_ms what the link alone needs for that
computes_ms  in one more step of ours under the profiler, how long the GPU only computed. Likewise the next three
kernels_ms   the sum of that step's kernels, without the link's
retries      times that the allocator ran into the cap in a round, and had to wait for the GPU
loss         of the last timed step. It only shows that the values are sane: zeros and NaNs make matmuls faster
"""

from dataclasses import replace
from typing import Any

import driver
from link import Level, Link
from settings import CARD_GIB, Job, Setting

WAVE = 5  # contenders whose stubs fit on the GPU together
COLUMNS = {
    **dict.fromkeys(["step_ms", "each_ms", "warm_up_ms", "wire_ms", "sent_gb"], ".1f"),
    **dict.fromkeys(["computes_ms", "sends_ms", "both_ms", "neither_ms", "kernels_ms"], ".1f"),
    **dict.fromkeys(["peak_mib", "budget_mib", "retries", "turn_s"], ".0f"),
    "cap_gib": ".1f",
    "loss": ".2f",
}


def row(name: str, model: str, link: Link | None, *contenders: str, world_size: int = 8, **changes: Any) -> Setting:
    return Setting(name, contenders, "fake", world_size, model, link=link, **{"rounds": 1, "steps": 3} | changes)


NVLINK, PCIE = Link(Level(360)), Link(Level(45))
SENDS_LEAST = "fsdp2-keep:no_sync=True", "fsdp2-keep:no_sync=True,prefetch=2"
# In each: auto, our best by hand, FSDP2 tuned in two ways, and FSDP2 as it is usually run.
ROWS = {
    setting.name: setting
    for setting in [
        row("slow", "8b", PCIE, "auto", "stage1", *SENDS_LEAST, "fsdp2", micro_batches=4),
        row("slower", "8b", Link(Level(20)), "auto", "stage1", *SENDS_LEAST, "fsdp2", micro_batches=4),
        row(
            "70b",
            "llama70b",
            Link(Level(200)),
            "auto",
            "stage3:recompute=auto,bucket_mb=1800",
            "fsdp2:share=0.4,prefetch=2",
            "fsdp2:share=0.3,prefetch=2,keep=0.14,expandable=True",
            "fsdp2:checkpoint=True",
            world_size=32,
            tokens=2048,
        ),
        row("short", "8b", NVLINK, "auto", "stage2", "fsdp2-keep", "fsdp2-keep:prefetch=2", "fsdp2", steps=5),
        row(
            "full",
            "8b",
            NVLINK,
            "auto",
            "stage3:recompute=auto",
            "fsdp2:share=0.7,prefetch=1,expandable=True",
            "fsdp2-keep:share=0.45,prefetch=1",
            "fsdp2:checkpoint=True",
            tokens=16384,
        ),
        row(
            "moe",
            "moe",
            NVLINK,
            "auto",
            "stage3:recompute=auto",
            "fsdp2:share=0.3,prefetch=2",
            "fsdp2:share=0.5,prefetch=1,keep=0.08,expandable=True",
            "fsdp2:checkpoint=True",
            steps=4,
        ),
        row(
            "experts",
            "moe",
            NVLINK,
            "auto:experts=8",
            "stage3:experts=8,recompute=auto",
            "auto",
            "fsdp2:experts=8,keep=1,prefetch=2,expandable=True",
            rounds=3,  # the host sets the pace, and varies
        ),
        row(
            "lora",
            "lora",
            None,  # the link is Python code with side effects, which capture() would not replay
            "auto:capture=True",
            "stage2:capture=True",
            "fsdp2-keep:capture=True",
            "fsdp2-keep:capture=True,shard_frozen=False,group=6",
            "fsdp2:capture=True",
            "auto",  # not replayed
            tokens=2048,
            reads_loss=True,
            rounds=3,
            steps=20,
        ),
        row(
            "40gb",
            "8b",
            PCIE,
            "auto",
            "stage3:recompute=auto",
            "fsdp2:share=0.25,prefetch=1,keep=0.55,expandable=True",
            "fsdp2:checkpoint=True,prefetch=1,keep=0.75,expandable=True",
            "fsdp2:checkpoint=True",
            micro_batches=4,
        ),
        row(
            "nodes",
            "8b",
            Link(Level(360), between=Level(25, latency_us=50)),
            "auto",
            "auto:shard_size=8",
            "fsdp2-keep:no_sync=True,prefetch=2",
            "fsdp2-keep:shard_size=8,prefetch=1",
            "fsdp2:shard_size=8",
            world_size=32,
            micro_batches=2,
        ),
    ]
}
CAPS_GIB = {"40gb": 38.5}


def at_speed(setting: Setting, gb_per_s: float) -> Setting:
    """The setting with its slowest level at this bandwidth."""
    link = setting.link or NVLINK
    level = "between" if link.between else "inside"
    link = replace(link, **{level: replace(getattr(link, level), gb_per_s=gb_per_s)})
    return replace(setting, name=f"{setting.name}@{gb_per_s:g}", link=link if gb_per_s else None)


def jobs_of(contender: str, settings: list[Setting], cap: int) -> list[Job]:
    """Ours plans for its link, and so starts anew on each. A peer goes through them all in one turn."""
    jobs = [Job(each, contender, cap) for each in settings]
    if jobs[0].is_ours or not all(each.link for each in settings):
        return jobs
    return [replace(jobs[0], also_in=tuple(settings[1:]))]


def main() -> None:
    parser = driver.parser(__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--link", type=float, nargs="+", help="GB/s in place of each row's; 0 is a bare fake group")
    parser.add_argument("--cap", type=float, help="GiB of GPU memory in place of each row's")
    parser.add_argument("--only", type=int, nargs="+", help="of each row's contenders, those at these places, from 0")
    args = parser.parse_args()
    bench = driver.Driver("-".join(["wire", *args.rows]), args)
    waves = []
    for name in args.rows:
        setting = bench.adjust(ROWS[name])
        cap = int((args.cap or CAPS_GIB.get(name, CARD_GIB)) * driver.GIB)
        contenders = [each for place, each in enumerate(setting.contenders) if not args.only or place in args.only]
        settings = [at_speed(setting, gb_per_s) for gb_per_s in args.link] if args.link else [setting]
        jobs = [job for contender in contenders for job in jobs_of(contender, settings, cap)]
        waves += [jobs[first : first + WAVE] for first in range(0, len(jobs), WAVE)]
    if not waves:
        parser.error("--only names no contender of these rows")
    bench.run_in_turns(waves, COLUMNS)
    bench.finish()


if __name__ == "__main__":
    main()
