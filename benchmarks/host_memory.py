"""How far each rank's host memory rises while rank 0 builds a model and the others get their shards from it.

RANKS=4 launch/gloo.sh benchmarks/host_memory.py
"""

import argparse
import re
from pathlib import Path

import models
import torch
import torch.distributed as dist

import deepcompile

MIB = 2**20


def status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def build_and_prepare(name: str, device: torch.device) -> models.Model:
    with torch.device("meta" if dist.get_rank() else "cpu"):
        model = models.construct(name)
    return deepcompile.prepare(model, torch.optim.AdamW(model.parameters()), zero_stage=3, device=device)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models.SHAPES, default="large")
    name = parser.parse_args().model
    device = deepcompile.init_distributed()
    build_and_prepare("tiny-1b" if name in models.transformers_models.SHAPES else "tiny", device)  # loads the libraries

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_mib("VmRSS")
    sizes = [param.numel() * param.element_size() / MIB for param in build_and_prepare(name, device).parameters()]
    rises = [None] * dist.get_world_size()
    dist.all_gather_object(rises, status_mib("VmHWM") - before)
    if dist.get_rank() == 0:
        print(f"MiB: model {sum(sizes):,.0f}, shard {sum(sizes) / len(rises):,.0f}, largest weight {max(sizes):,.0f}")
        print("Rise of each rank's peak:", *(f"{rise:,.0f}" for rise in rises))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
