"""Owners are balanced, by arithmetic on the layouts of the benchmarks' models."""

from collections import Counter

import pytest
import torch

from deepcompile._features.optimizers.owners import Owners, cost, pieces
from deepcompile._zero.config import Config
from deepcompile._zero.layout import Spec, make_layout

LARGE = 8, 2048, 2048, 5632  # layers, width, the width of keys, feed-forward
LLAMA_8B = 32, 4096, 1024, 14336


def owners_of(model, ranks, stage=3):
    layers, width, keys, hidden = model
    block = [(width, width), (keys, width), (keys, width), (width, width), *[(hidden, width)] * 2, (width, hidden)]
    specs = [
        Spec(f"{layer}.{number}", size, (size[1], 1), torch.bfloat16, optimizer=0, block=str(layer) * (stage == 3))
        for layer in range(layers)
        for number, size in enumerate(block)
    ]
    return Owners(make_layout(specs, Config(stage), "cuda", ranks), range(len(specs)), 1)


def loads(owners, slots, measure):
    found = Counter()
    for slot in slots:
        found[owners.of[slot]] += measure(owners.layout.slots[slot].spec)
    return found


def newton_schulz_flops(spec):
    short, long = sorted(spec.size)
    return 4 * short**2 * long + 2 * short**3


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("model", "ranks"), [(LARGE, 8), (LLAMA_8B, 8), (LLAMA_8B, 64)])
def test_work_and_state_are_balanced(model, ranks, stage):
    owners = owners_of(model, ranks, stage)
    for measure in (cost, newton_schulz_flops, lambda spec: spec.numel):
        by_rank = loads(owners, owners.slots, measure)
        # On 64 ranks some must take two of the 96 feed-forward matrices, so nothing could do better.
        least = 2 * max(measure(slot.spec) for slot in owners.layout.slots) if ranks == 64 else by_rank.total() / ranks
        assert max(by_rank.values()) == least <= 1.11 * by_rank.total() / ranks
    by_rank = loads(owners, owners.slots, cost)
    assert by_rank[0] == max(by_rank.values())  # the benchmark times rank 0
    # Even if every rank waited for the slowest in each round.
    slowest = sum(max(loads(owners, each, newton_schulz_flops).values()) for each in owners.rounds(owners.slots))
    assert slowest <= 1.2 * loads(owners, owners.slots, newton_schulz_flops).total() / ranks


def test_rounds_and_pieces_cover_each_slot_once():
    owners = owners_of((3, 40, 7, 90), 5)
    assert sorted(slot for each in owners.rounds(owners.slots) for slot in each) == owners.slots
    for slot in owners.slots:
        parts = {shard: owners.layout.part(slot, shard)[0] for shard in range(5)}
        expected = {shard: part.stop - part.start for shard, part in parts.items() if part.start < part.stop}
        assert dict(pieces(owners.layout, slot)) == expected
