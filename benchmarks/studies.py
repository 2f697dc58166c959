"""Measurements beyond step time, one a command.

recompute  the 8B model against its budget, beside checkpointing and hand-picked shares
peaks      the least budget beside the peak of a job that spends nothing
offload    offload_optimizer="auto" against FSDP2's CPU offload, under a cap on GPU memory
scaling    step time on 2 to 16 gloo ranks whose hosts pause at random; wants a core for each rank
"""

from dataclasses import replace

import driver
from driver import GIB, Driver, Row, print_table
from settings import CARD_GIB, SETTINGS, Job, Setting


def jobs(setting: Setting) -> list[Job]:
    return [Job(setting, contender) for contender in setting.contenders]


def succeeded(rows: list[Row]) -> list[Row]:
    return [row for row in rows if "error" not in row]


def recompute(bench: Driver) -> None:
    """Each contender's cap is its budget or expected peak with room for fragmentation, which decides the waves."""
    caps = {f"stage3:recompute=auto,memory_budget={gib}GiB": gib for gib in (27, 44, 56)}
    caps |= {"stage3:recompute=auto": CARD_GIB}
    by_hand = {"checkpoint=True": 27, "share=0.25": 44, "share=0.7": CARD_GIB}
    caps |= {f"{name}:{choice}": gib for choice, gib in by_hand.items() for name in ("stage3", "fsdp2")}
    setting = bench.adjust(Setting("8b", tuple(caps), "fake", 8, "8b", tokens=16384, rounds=2, steps=2))
    batch = [
        Job(setting, each, int(min(caps.get(each, CARD_GIB) / 0.85, CARD_GIB) * GIB)) for each in setting.contenders
    ]
    rows = succeeded(bench.run(batch))
    seconds = dict.fromkeys(["first_step_s", "warm_up_s"], ".1f")
    sizes = dict.fromkeys(["budget_mib", "least_budget_mib", "warm_up_peak_mib", "peak_mib"], ",.0f")
    print_table(rows, {"step_ms": ".1f"} | sizes | seconds)


def peaks(bench: Driver) -> None:
    settings = [bench.adjust(Setting(model, (), "fake", 8, model, rounds=1, steps=1)) for model in ("large", "1b")]
    contenders = "stage3", "stage3:memory_budget=1TiB"  # the planner counts only under a budget
    batch = [Job(setting, each) for setting in settings for each in contenders]
    rows = succeeded(bench.run(batch, {}))
    for row in rows:
        row["contender"] = f"{row['setting']['model']} {row['contender']}"
    print_table(rows, dict.fromkeys(["least_budget_mib", "peak_mib"], ",.0f"))


def offload(bench: Driver) -> None:
    cap = int(bench.args.cap * GIB)
    auto = f"offload_optimizer=auto,memory_budget={int(0.9 * cap)}"  # the cap counts fragmentation too
    contenders = (f"stage3:{auto}", f"stage2:{auto}", "stage3:offload_optimizer=True", "fsdp2:offload=True")
    setting = bench.adjust(replace(SETTINGS["nccl1"], name="offload", contenders=contenders, rounds=3, steps=3))
    bench.run([Job(setting, contender, memory_cap=cap) for contender in setting.contenders])


def scaling(bench: Driver) -> None:
    for ranks in bench.args.ranks:
        meshes = [f"stage3:shard_size={ranks // 2}"] * (ranks > 2)
        contenders = ("ddp", "stage2", "stage3", *meshes, "fsdp2")
        setting = Setting(f"gloo{ranks}", contenders, "gloo", ranks, "narrow", tokens=64, micro_batches=4)
        bench.run(jobs(bench.adjust(replace(setting, device="cpu", compiler="eager", rounds=5, steps=2, delay_ms=10))))


def main() -> None:
    studies = {study.__name__: study for study in (recompute, peaks, offload, scaling)}
    parser = driver.parser(__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--cap", type=float, default=8, help="GiB of GPU memory for offload (%(default)s)")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16], help="for scaling (%(default)s)")
    args = parser.parse_args()
    bench = Driver(args.study, args)
    studies[args.study](bench)
    bench.finish()


if __name__ == "__main__":
    main()
