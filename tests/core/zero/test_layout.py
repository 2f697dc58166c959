"""Layouts and plans are pure arithmetic."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deepcompile._torch import ops
from deepcompile._zero.config import MIB, Config
from deepcompile._zero.layout import ALIGNMENT, Spec, make_layout


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 200), min_size=1, max_size=12), st.integers(1, 9), st.integers(1, 900))
def test_the_ranks_parts_cover_each_parameter_once(sizes, ranks, bucket_bytes):
    specs = [Spec(f"p{i}", (size,), (1,), torch.float32, param_group=i % 2) for i, size in enumerate(sizes)]
    layout = make_layout(specs, Config(bucket_mb=bucket_bytes / MIB), "cpu", ranks)
    for index, bucket in enumerate(layout.buckets):
        flat = torch.full((bucket.numel,), -1)
        for slot in bucket.slots:
            assert layout.slots[slot].offset % ALIGNMENT == 0 and (layout.slots[slot].view(flat) == -1).all()
            layout.slots[slot].view(flat).copy_(1000 * slot + torch.arange(sizes[slot]))
        assert len(bucket.slots) == 1 or 4 * sum(sizes[slot] for slot in bucket.slots) <= bucket_bytes + 1
        for slot in bucket.slots:
            parts = [layout.part(slot, rank) for rank in range(ranks)]
            shards = flat.view(ranks, layout.shard_numel(index))
            in_shards = torch.cat([shard[part] for shard, (part, _) in zip(shards, parts, strict=True)])
            in_parameter = torch.cat([torch.arange(sizes[slot])[part] for _, part in parts])
            assert torch.equal(in_shards - 1000 * slot, in_parameter)
            assert torch.equal(in_parameter, torch.arange(sizes[slot]))


def plan(trace, prefetch_bytes):
    events = [2 * int(event[1]) + (event[0] == "r") for event in trace.split()]
    steps = ops.load().make_plan(events, [100] * 6, prefetch_bytes)
    return " ".join(f"{step.kind[0]}{step.bucket}" for step in steps)


def test_gathers_move_ahead_of_reductions_as_far_as_the_prefetch_allows():
    trace = "g0 r0 g1 r1 g2 r2 g3 r3"
    assert plan(trace, 100) == "g0 g1 r0 g2 r1 g3 r2 r3"
    assert plan(trace, 200) == "g0 g1 g2 r0 g3 r1 r2 r3"


def test_close_needs_share_a_gather_and_distant_ones_do_not():
    assert plan("g0 g1 g0 g2", 100) == "g0 g1 g2"
    assert plan("g0 g1 g2 g3 g4 g0", 100) == "g0 g1 g2 g3 g4 g0"


def test_small_parts_of_blocks_share_buckets():
    def block(name):
        frozen = Spec(f"{name}.weight", (1600,), (1,), torch.float32, trainable=False, block=name)
        return [frozen, Spec(f"{name}.adapter", (100,), (1,), torch.float32, block=name)]

    layout = make_layout([spec for name in "abcdefgh" for spec in block(name)], Config(zero_stage=3), "cpu", 2)
    assert [len(bucket.slots) for bucket in layout.buckets if bucket.trainable] == [4, 4]
    assert [len(bucket.slots) for bucket in layout.buckets if not bucket.trainable] == [1] * 8
