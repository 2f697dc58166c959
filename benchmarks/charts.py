"""Draws the manual's charts from the results of other benchmarks. It needs matplotlib, but no GPU.

python benchmarks/wire.py slow --link 10 45 120 400 --contenders auto fsdp2-keep:no_sync=True fsdp2 zero3
python benchmarks/charts.py bandwidth build/benchmarks/wire-slow.json
python benchmarks/studies.py recompute
python benchmarks/charts.py budget build/benchmarks/recompute.json
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.figure import Figure

Rows = list[dict[str, Any]]


def bandwidth(axes: Any, measured: Rows) -> None:
    """A line for each contender."""
    lines: dict[str, list[tuple[float, float]]] = {}
    for row in measured:
        link = row["setting"]["link"]
        lines.setdefault(row["contender"], []).append(((link["between"] or link["inside"])["gb_per_s"], row["step_ms"]))
    for name, points in lines.items():
        axes.loglog(*zip(*sorted(points), strict=True), "o-", label=name)
    speeds = sorted({speed for points in lines.values() for speed, _ in points})
    axes.set_xticks(speeds, [f"{each:g}" for each in speeds])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter("{x:,.0f}")
    axes.set(xlabel="the emulated link, in GB/s")


def budget(axes: Any, measured: Rows) -> None:
    """Contenders without a budget stand at their peak."""
    points = sorted((row["budget_mib"] / 1024, row["step_ms"]) for row in measured if "budget_mib" in row)
    axes.plot(*zip(*points, strict=True), "o-", label='recompute="auto"')
    for kind, marker, label in [("stage3", "x", "ours, by hand"), ("fsdp2", "s", "FSDP2, by hand")]:
        rows = [row for row in measured if row["contender"].startswith(kind) and "budget_mib" not in row]
        axes.plot([row["peak_mib"] / 1024 for row in rows], [row["step_ms"] for row in rows], marker, label=label)
    for row in rows:
        place = row["peak_mib"] / 1024, row["step_ms"]
        axes.annotate(row["contender"].partition(":")[2], place, xytext=(7, -3), textcoords="offset points")
    axes.set(xlabel="the budget, or else the peak, in GiB", xlim=(20, 80))


def main() -> None:
    charts = {"bandwidth": bandwidth, "budget": budget}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chart", choices=charts)
    parser.add_argument("results", type=Path, nargs="+", help="JSON files; the chart is written beside the first")
    args = parser.parse_args()
    rows = [row for path in args.results for row in json.loads(path.read_text())["rows"] if "error" not in row]
    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    charts[args.chart](axes := figure.subplots(), rows)
    axes.set(ylabel="ms per step")
    axes.legend()
    figure.savefig(args.results[0].with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
