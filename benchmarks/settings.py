"""What is measured: a setting says where and on what, and a job adds the contender."""

import ast
from dataclasses import dataclass, field
from typing import Any

from link import Link

STAGES = ("stage0", "stage1", "stage2", "stage3")
CARD_GIB = 78.5  # what an 80 GB card has free


@dataclass(frozen=True)
class Setting:
    name: str
    contenders: tuple[str, ...]
    backend: str
    world_size: int
    model: str = "large"
    tokens: int = 4096  # per rank and micro-batch
    micro_batches: int = 1
    device: str = "cuda"  # bf16 over fp32 masters on "cuda", fp32 on "cpu"
    rounds: int = 9
    steps: int = 12  # per round
    is_slow: bool = False  # a step takes most of a minute, so one warms up and none is profiled
    compiler: str = "inductor"
    link: Link | None = None  # emulated, under a fake group
    reads_loss: bool = False  # at each step, so the host can't run ahead

    @property
    def processes(self) -> int:
        return 1 if self.backend == "fake" else self.world_size


@dataclass
class Job:
    setting: Setting
    contender: str  # NAME or NAME:KEY=VALUE,KEY=VALUE
    memory_cap: int | None = None  # bytes that the CUDA allocator may reserve
    env: dict[str, str] = field(default_factory=dict)
    also_in: tuple[Setting, ...] = ()  # the same but for the link; only for a contender that doesn't plan by it

    @property
    def kind(self) -> str:
        return self.contender.partition(":")[0]

    @property
    def is_ours(self) -> bool:
        return self.kind.startswith(("auto", "stage"))

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in self._pairs().items() if key not in ("checkout", "expandable")}

    @property
    def checkout(self) -> str | None:
        """Another version of deepcompile to run, for comparing two in one run."""
        return self._pairs().get("checkout")

    @property
    def expandable(self) -> bool:
        """Whether the CUDA allocator uses expandable segments, which waste less of a full card."""
        return self._pairs().get("expandable", False)

    @property
    def profiled_steps(self) -> int:
        """A whole round where the trace is short: a GPU runs its first steps after a rest at a higher clock."""
        return self.setting.steps if self.options.get("capture") else min(3, self.setting.steps)

    def _pairs(self) -> dict[str, Any]:
        pairs = (pair.partition("=") for pair in self.contender.partition(":")[2].split(",") if pair)
        return {key: literal_or_text(value) for key, _, value in pairs}


def literal_or_text(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


SETTINGS = {
    setting.name: setting
    for setting in [
        Setting("nccl1", ("floor", *STAGES, "ddp", "fsdp2", "deepspeed1", "deepspeed3"), "nccl", 1),
        Setting("1b", ("stage2", "stage3", "fsdp2", "fsdp2-keep", "simplefsdp"), "fake", 8, "1b", rounds=7, steps=4),
        Setting("gloo2", ("ddp", *STAGES, "fsdp2"), "gloo", 2, "small", tokens=256, device="cpu", rounds=41, steps=1),
    ]
}
