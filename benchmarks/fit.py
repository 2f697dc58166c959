"""Time jobs that fit only with host memory, as rank 0 of 8. The columns are those of wire.py.

    python benchmarks/fit.py long small-card fits
    python benchmarks/fit.py longest one-sequence 70b-lora --timeout 900  # the first two take minutes each

row           target
longest       a step on 327,680 tokens, in sequences of 8,192. Its host needs about 110 GiB
one-sequence  a step on a single sequence of 131,072 tokens
long          1.2 times the throughput of FSDP2 under save_on_cpu, and ahead of it under TRL's offloading
small-card    twice the throughput of FSDP2 with CPUOffloadPolicy, on 6 GiB
70b-lora      a step on 16 GiB
fits          no slower than without the offloads, and nothing pinned

The first three need liger-kernel, and long needs trl too.
"""

import driver
from settings import CARD_GIB, Job
from wire import COLUMNS, NVLINK, row

AUTO, ON_DEVICE = "auto:expandable=True", "offload_activations=False,offload_params=False"
CHECKPOINTED = "fsdp2:checkpoint=True"
ROWS = {
    setting.name: setting
    for setting in [
        row("longest", "liger-8b", None, AUTO, tokens=327680, steps=1, is_slow=True),
        row("one-sequence", "long-liger-8b", None, AUTO, tokens=131072, steps=1, is_slow=True),
        row(
            "long",
            "liger-8b",
            None,
            AUTO,
            f"{AUTO},{ON_DEVICE}",
            f"{CHECKPOINTED},saves=save_on_cpu",
            f"{CHECKPOINTED},saves=trl",
            tokens=65536,
            steps=2,
        ),
        row("small-card", "8b", NVLINK, AUTO, f"{CHECKPOINTED},offload=True,expandable=True", micro_batches=4, steps=2),
        row("70b-lora", "70b-lora", NVLINK, AUTO, tokens=2048, steps=2),
        row("fits", "8b", NVLINK, "auto", f"auto:{ON_DEVICE}", steps=5),
    ]
}
CAPS_GIB = {"small-card": 6, "70b-lora": 16}


def main() -> None:
    parser = driver.parser(__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    args = parser.parse_args()
    bench, waves = driver.Driver("-".join(["fit", *args.rows]), args), []
    for name in args.rows:
        setting, cap = bench.adjust(ROWS[name]), int(CAPS_GIB.get(name, CARD_GIB) * driver.GIB)
        env = {"TRITON_INTERPRET": "1"} if args.smoke and "liger" in setting.model else {}
        runs = [each for each in setting.contenders if not (args.smoke and each.endswith("trl"))]  # it needs a GPU
        waves.append([Job(setting, contender, cap, env) for contender in runs])
    bench.run_in_turns(waves, COLUMNS | {"pinned_mib": ".0f"})
    bench.finish()


if __name__ == "__main__":
    main()
