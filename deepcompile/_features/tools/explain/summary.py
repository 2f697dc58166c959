"""The report on one screen: a line for each topic, then advice where the counts suggest some."""

import textwrap
from collections.abc import Iterator, Sequence

from torch import nn

from ...._backend.records import GraphRecord
from ...._zero.config import MIB
from ...._zero.state import ModelState
from ...budget.planner import planners
from ...budget.sizes import format_size
from ...capture.observed import outcomes_of
from . import eager_blocks, facts
from .link_advice import link_advice, waited
from .text import table

_WIDTH = 100
_USUAL_GRAPHS = 4  # for one parameter: training and evaluation, each with fixed and with varying shapes
_WORTH_OVERLAPPING = MIB  # a smaller bucket costs its collective's latency, however it is cut
_STEPS_TO_SETTLE = 3
_MOST_CAUSES = 2


def summarize(module: nn.Module, states: Sequence[ModelState], records: Sequence[GraphRecord]) -> str:
    if not states:
        return textwrap.fill(facts.NO_STATE, _WIDTH)
    rows = [row for state in states for row in _rows(state, records)]
    rows.append(("graphs", f"{len(records)} compiled, {sum(bool(each.graph_break) for each in records)} with a break"))
    advice = [*_graph_advice(module, states, records), *(each for state in states for each in _step_advice(state))]
    bullets = [
        textwrap.fill(each, _WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
        for each in dict.fromkeys(advice)
    ]
    return "\n".join([table(rows, "<<"), "", "Advice:" if bullets else "No advice.", *bullets])


def _rows(state: ModelState, records: Sequence[GraphRecord]) -> Iterator[tuple[str, str]]:
    params, buckets, talk = state.params, state.layout.buckets, state.agreement.last_step
    total, trainable = sum(p.numel() for p in params), sum(p.numel() for p in params if p.requires_grad)
    yield "setup", facts.setup(state)
    yield "weights", f"{total:,} in {len(params):,} parameters, {trainable:,} trainable"
    yield "buckets", f"{len(buckets)}, of up to {format_size(max(bucket.nbytes for bucket in buckets))}"
    if state.prepared:
        usage = facts.memory_usage(state, records)
        most = max(usage, key=usage.__getitem__)
        budget = f", budget {format_size(facts.budget_of(state))}" if facts.budget_of(state) else ""
        yield "memory", f"{format_size(sum(usage.values()))} planned{budget}; {most} {format_size(usage[most])}"
        if state in planners:
            yield "plan", facts.memory_plan(state)[1].describe(len(buckets))
        if choice := facts.choice(state):
            yield "recompute", choice
    yield "last step", f"{talk.waited} waits for other hosts, {talk.negotiations} negotiations"
    if text := waited(state):
        yield "link", text
    if outcomes_of(state):
        yield "replays", f"{outcomes_of(state)['replayed']} of {outcomes_of(state).total()} calls"
    yield "eager path", f"{len(facts.eager_slots(state))} of {len(params):,} parameters"


def _graph_advice(module: nn.Module, states: Sequence[ModelState], records: Sequence[GraphRecord]) -> Iterator[str]:
    yield from (causes := eager_blocks.causes(module, states))[:_MOST_CAUSES]
    if not records:
        if any(state.steps for state in states) and not causes:
            yield "Nothing is compiled. Call deepcompile.compile_blocks(model)."
        return
    if breaks := [record.graph_break for record in records if record.graph_break]:
        yield f"Graph breaks cost host time. Compile with fullgraph=True to see how to avoid this one: {breaks[0]}"
    # compile_blocks() leaves embeddings eager, since they are faster so.
    tables = {id(each.weight) for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    eager = [
        state.layout.slots[slot].name
        for state in states
        for slot in facts.eager_slots(state)
        if id(state.params[slot]) not in tables
    ]
    if eager:
        names = eager[0] + (f" and {len(eager) - 1} more" if eager[1:] else "")
        yield f"Eager code made gradients for {names}. They are right, but each costs a copy. Compile that code."
    traced = [record for record in records if not record.is_variant]
    most = max(sum(param in record.params for record in traced) for state in states for param in state.params)
    if most > _USUAL_GRAPHS:
        yield (
            f"{most} graphs use the same parameter, so the model probably recompiles. TORCH_LOGS=recompiles tells "
            "why. If shapes vary, pad them or compile with dynamic=True."
        )


def _step_advice(state: ModelState) -> Iterator[str]:
    if state.config.debug:
        yield "Debug mode slows every step. Switch it off before you measure."
    if state.steps < _STEPS_TO_SETTLE:
        yield f"The counts settle after {_STEPS_TO_SETTLE} steps. Call explain() again then."
    elif state.agreement.last_step.plan_misses:
        yield (
            f"The last step left the plan of collectives, because {state.runtime.latest_miss}. Let all ranks use "
            "the same parameters in the same order; or use larger buckets or a lower stage."
        )
    trainable = [bucket for bucket in state.layout.buckets if bucket.trainable]
    is_one_large = len(trainable) == 1 and trainable[0].slots[1:] and trainable[0].nbytes > _WORTH_OVERLAPPING
    if is_one_large and state.ranks.size > 1:
        yield "All gradients travel in one bucket, so nothing overlaps with backward. Give prepare() a lower bucket_mb."
    yield from link_advice(state)
    plain = [(reason, count) for reason, count in outcomes_of(state).most_common() if reason != "replayed"]
    if plain and plain[0][1] > max(outcomes_of(state)["replayed"], _STEPS_TO_SETTLE + 1):
        yield f"A captured function ran plainly {plain[0][1]} times, because {plain[0][0].rstrip('.')}."
