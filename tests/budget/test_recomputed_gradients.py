"""Whatever recompute="auto" chooses, the result is eager's."""

import functools
import gc
import os
import weakref

import pytest
import torch
import torch.nn.functional as F
from budgets import Block, Dropping, Tower, budget_for, by_blocks, check_recomputing, choice_of, planner_of, whole
from support import STAGES, assert_same_records, by_shapes_alone, check, on_ranks, start, train
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import deepcompile


@pytest.mark.parametrize("compile_it", [whole, by_blocks])
@pytest.mark.parametrize("stage", STAGES)
@on_ranks()
def test_dropout_at_every_stage(stage, compile_it):
    first, *_, last = check_recomputing(stage, functools.partial(Tower, Dropping), compile_it)
    assert first.operators["matmul"] > 0
    assert first.kept < last.kept < last.kept_without


@on_ranks()
def test_inductor_draws_the_same_dropout_with_and_without():
    model = functools.partial(Tower, Dropping, 2)
    plain = start(3, model, compiler="inductor")
    train(plain)
    # Dynamo has graphs that can't recompute by now, and must not take those.
    lean = start(3, model, compiler="inductor", recompute="auto", memory_budget="1GiB")
    train(lean, 1)
    assert choice_of(lean).operators["matmul"] > 0
    for step in (1, 2):
        lean.loss(step).backward()
        lean.step()
    assert choice_of(lean).kept == choice_of(lean).kept_without
    assert_same_records(lean, plain)


@torch.library.custom_op("deepcompile_tests::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


class OwnNoise(Block):
    def middle(self, hidden):
        return hidden.tanh() * noise(hidden.detach())


class DroppingAttention(Block):
    def middle(self, hidden):
        heads = hidden.view(32, 2, -1, hidden.shape[-1])
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2).reshape_as(hidden)


class Annealing(Block):
    """Reads a buffer, and then changes it."""

    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("heat", torch.ones(4 * width))

    def middle(self, hidden):
        result = (hidden * self.heat.exp()).sin()
        self.heat.mul_(0.5)
        return result


class AnnealingByACopy(Annealing):
    def middle(self, hidden):
        result = (hidden * self.heat.clone()).sin()
        self.heat.mul_(0.5)
        return result


class InPlace(Block):
    def forward(self, x):
        update = self.down(self.middle(self.up(x * 2)))
        return x.add_(update)


class Checkpointed(Dropping):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False) + self.down(self.up(x).tanh())


class Broken(Dropping):
    def middle(self, hidden):
        torch._dynamo.graph_break()
        return super().middle(hidden)


@pytest.mark.parametrize("block", [OwnNoise, DroppingAttention, InPlace, Checkpointed])
@on_ranks()
def test_what_cannot_be_repeated_is_kept(block):
    first, *_ = check_recomputing(3, functools.partial(Tower, block), by_blocks)
    assert first.kept < first.kept_without


class GroupedAttention(Block):
    """Four heads of queries share one of keys and values. On a GPU only 16 bits take a kernel for that."""

    def middle(self, hidden):
        heads = hidden.view(2, -1, 4, 16).transpose(1, 2).bfloat16()
        mixed = F.scaled_dot_product_attention(heads, heads[:, :1], heads[:, 1:2], is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).reshape_as(hidden).float()


@on_ranks(world=1)
def test_attention_with_fewer_heads_of_keys():
    first, *_ = check_recomputing(3, functools.partial(Tower, GroupedAttention), by_blocks, steps=1)
    assert first.kept < first.kept_without


class Selecting(Block):
    def middle(self, hidden):
        doubled = torch.cat([hidden, hidden], dim=1)
        return doubled[:, torch.arange(doubled.shape[1], device=hidden.device) % 2 == 0]


@on_ranks(world=1)
def test_a_matmul_whose_width_depends_on_data():
    check(2, train, functools.partial(Tower, Selecting, 1), compile_args={"fullgraph": True})


@on_ranks(world=1)
def test_a_buffer_that_forward_changes():
    check(2, train, functools.partial(Tower, AnnealingByACopy, 1), compiler="inductor")
    first, *_ = check_recomputing(2, functools.partial(Tower, Annealing), by_blocks)
    assert first.kept < first.kept_without


class Centring(Block):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("mean", torch.ones(4 * width))

    def middle(self, hidden):
        return (hidden - self.mean).tanh()


class MovingCentres(Tower):
    def forward(self, x):
        loss = super().forward(x)
        for block in self.blocks:
            block.mean.data.mul_(0.5)
        return loss


@on_ranks(world=1)
def test_a_buffer_that_changes_between_forward_and_backward():
    first, *_ = check_recomputing(3, functools.partial(MovingCentres, Centring), by_blocks)
    assert first.operators["matmul"] > 0


class Counting(Block):
    def middle(self, hidden):
        return hidden.tanh() / (hidden > -9).sum().item()


@on_ranks(world=1)
def test_a_number_taken_from_a_tensor():
    first, *_, last = check_recomputing(
        2, functools.partial(Tower, Counting, 2), share=9, compile_args={"fullgraph": True}
    )
    assert first.kept < last.kept


@on_ranks()
def test_under_other_saved_tensor_hooks_the_least_is_saved():
    def loop(run):
        by_blocks(run)
        for step in range(3):
            saved.clear()
            with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
                loss = run.loss(step)
            loss.backward()
            run.step()

    saved = []
    check(2, loop, Tower, compiler=None, recompute="auto")
    assert saved and (256, 64) not in [each.shape for each in saved]


@on_ranks()
def test_graph_breaks():
    assert check_recomputing(3, functools.partial(Tower, Broken))


class CheckpointsAround(Tower):
    def __init__(self, reentrant):
        super().__init__(Dropping)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.blocks[0](x)
        for block in self.blocks[1:3]:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.blocks[3](x).square().mean()


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks()
def test_checkpoints_around_some_blocks(reentrant):
    first, *_, last = check_recomputing(3, functools.partial(CheckpointsAround, reentrant), by_blocks, share=1)
    assert first.kept < last.kept


@on_ranks()
def test_ranks_choose_differently():
    model = functools.partial(Tower, Dropping, rows=lambda step, rank: 512 if rank else 64)
    *_, last = check_recomputing(3, model, by_blocks, share=0.2, steps=4)
    assert (last.kept < last.kept_without) == (torch.distributed.get_rank() == 1)


@on_ranks()
@by_shapes_alone()
def test_accumulation_evaluation_and_a_retained_graph():
    budget = budget_for(0.3, 2, Tower)

    def loop(run):
        for step in range(3):
            with run.no_sync():
                run.loss(step).backward()
            loss = run.loss(step + 9)
            loss.backward(retain_graph=True)
            loss.backward()
            with torch.no_grad():
                run.loss(step + 20)
            run.step()

    check(2, loop, Tower, recompute="auto", memory_budget=budget)


def keeping_in_cache(folder, share):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    counters.clear()
    choices = check_recomputing(2, functools.partial(Tower, Block, 2), share=share, steps=2, compiler="inductor")
    return choices, counters["aot_autograd"]["total"] - counters["aot_autograd"]["autograd_cache_hit"]


def test_a_warm_cache_serves_each_choice_its_own_graph(cpu_ranks, tmp_path):
    def run(share):
        return cpu_ranks.run(keeping_in_cache, tmp_path, share, world=1)[0]

    (tight, _), (roomy, compiled) = run(0), run(3)
    assert compiled == 1 and tight[0] == roomy[0] and tight[1].kept < roomy[1].kept
    assert run(3) == (roomy, 0)
    for record in (tmp_path / "deepcompile").iterdir():
        record.unlink()
    assert run(3)[0] == roomy
    cpu_ranks.restart()  # torch remembers paths in the folder


@on_ranks(world=1, cpu=True)
def test_a_graph_compiled_later_runs_only_on_shapes_that_it_allows():
    def assume_the_traced_rows(module, context):
        if context.kind == "forward" and fixes_rows:
            values = (node.meta["val"] for node in module.graph.find_nodes(op="placeholder"))
            int(next(value for value in values if isinstance(value, torch.SymInt)))

    def loop(run):
        if not run.is_oracle:
            deepcompile.experimental.register_pass(run.model, assume_the_traced_rows)
        for step in range(4):
            run.loss(step).backward()
            run.step()
            if not run.is_oracle:
                fixes_rows.append(True)
                is_fastest.append(choice_of(run).kept == choice_of(run).kept_without)

    fixes_rows, is_fastest = [], []
    model = functools.partial(Tower, rows=lambda step, rank: (200, 200, 100, 200)[step])
    check(2, loop, model, recompute="auto", compile_args={"dynamic": True})
    assert is_fastest == [False, True, False, True]


@pytest.mark.parametrize("compile_it", [whole, by_blocks])
@on_ranks(world=1)
def test_graphs_that_can_compile_again_keep_no_model_or_batch_alive(compile_it):
    run = compile_it(start(3, Tower, compiler=None if compile_it is by_blocks else "eager", recompute="auto"))
    (batch,) = run.batch(0, 0)
    run.forward(batch).backward()
    train(run, 2)
    references = [weakref.ref(each) for each in (run.model, planner_of(run), batch)]
    del run, batch
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("value", [True, "yes", 0.5])
def test_another_value_names_the_two(value):
    with pytest.raises(ValueError, match='recompute must be False or "auto"'):
        deepcompile.prepare(nn.Linear(1, 1), None, recompute=value)
