"""Draws step time against bandwidth from the results of wire.py. It needs matplotlib, but no GPU.

python benchmarks/wire.py slow --link 400 120 45 20 10 --contenders auto fsdp2-keep:no_sync=True fsdp2 zero3
python benchmarks/chart.py build/benchmarks/wire-slow.json
"""

import argparse
import itertools
import json
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

LABELS = {
    "auto": 'deepcompile, zero_stage="auto"',
    "fsdp2-keep:no_sync=True": "FSDP2, tuned",
    "fsdp2": "FSDP2, usual",
    "zero3": "DeepSpeed's ZeRO-3, keeping weights, not compiled",
}
STYLES = "o-", "x--", "s-", "+:"  # lines that tie still show


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="a JSON file; the chart is written beside it")
    path = parser.parse_args().results
    lines: dict[str, list[tuple[float, float]]] = {}
    for row in json.loads(path.read_text())["rows"]:
        if "error" not in row:
            level = row["setting"]["link"]["between"] or row["setting"]["link"]["inside"]
            lines.setdefault(row["contender"], []).append((level["gb_per_s"], row["step_ms"]))

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart"})  # text stays text, and ids repeat
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, points), style in zip(lines.items(), itertools.cycle(STYLES)):
        axes.loglog(*zip(*sorted(points), strict=True), style, label=LABELS.get(name, name))
    speeds = sorted({speed for points in lines.values() for speed, _ in points})
    axes.set_xticks(speeds, [f"{each:g}" for each in speeds])
    axes.minorticks_off()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="the emulated link, in GB/s", ylabel="ms per step")
    axes.legend()
    figure.savefig(path.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
