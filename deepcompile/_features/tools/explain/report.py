"""Reads this rank's state into a report. Nothing here communicates."""

import os
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import NamedTuple

from torch import nn

from ...._backend.records import GraphRecord, records_of
from ...._torch.modules import unwrap
from ...._zero.registry import states_of
from ...._zero.state import ModelState
from ...budget.planner import planners
from ...budget.sizes import format_size
from ...capture.observed import outcomes_of
from . import charts, eager_blocks, facts
from .link_advice import remedies, waited
from .summary import summarize
from .text import table


class Section(NamedTuple):
    title: str
    text: str


@dataclass(frozen=True, repr=False)
class Report:
    title: str
    sections: list[Section]
    graphs: list[Section]
    timeline: str  # SVG, like the next
    memory_curve: str
    _summary: str

    def summary(self) -> str:
        """One screen: the main counts, and advice where they suggest some. `str()` gives everything."""
        return f"{self.title}\n{self._summary}"

    def __repr__(self) -> str:
        parts = (f"== {title} ==\n{text}" for title, text in [*self.sections, *self.graphs])
        return "\n\n".join([self.title, *parts])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page that needs no other file, no script and no network."""
        template = string.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
        no_step = "<p><em>No step has run yet.</em></p>"
        page = template.substitute(
            title=escape(self.title),
            summary=escape(self._summary),
            timeline=self.timeline or no_step,
            memory=self.memory_curve or no_step,
            sections=_markup("<h2>{}</h2><pre>{}</pre>", self.sections),
            graphs=_markup("<details><summary>{}</summary><pre>{}</pre></details>", self.graphs),
        )
        Path(path).write_text(page, encoding="utf-8")


def explain(model: nn.Module) -> Report:
    """The buckets, schedule, memory plan and graphs of a model, as this rank knows them now."""
    module = unwrap(model)
    params = list(module.parameters())
    states, records = states_of(params), records_of(params)
    sections = [section for state in states for section in _describe(state, records)]
    if not states:
        sections.append(Section("Buckets", f"None. {facts.NO_STATE}"))
    breaks = [f"graph {number}: {each.graph_break}" for number, each in enumerate(records) if each.graph_break]
    sections.append(Section("Graph breaks", f"compiled graphs: {len(records)}, breaks: {len(breaks)}" + _lines(breaks)))
    if causes := eager_blocks.causes(module, states):
        sections.append(Section("Eager blocks", "\n".join(causes)))
    steps = [(state, events) for state in states if (events := charts.last_step(state))]
    return Report(
        f"deepcompile: {type(module).__name__}",
        sections,
        list(_graphs(states, records)),
        "".join(charts.timeline(*step) for step in steps),
        "".join(charts.memory_curve(*step) for step in steps),
        summarize(module, states, records),
    )


def _describe(state: ModelState, records: Sequence[GraphRecord]) -> list[Section]:
    slots = state.layout.slots
    eager = [slots[slot].name for slot in facts.eager_slots(state)]
    return [
        Section("Setup", facts.setup(state)),
        Section("Buckets", _buckets(state)),
        Section("Schedule", _schedule(state)),
        Section("Agreement", _agreement(state)),
        *([Section("Link", f"{waited(state)}\nTo shorten that:" + _lines(remedies(state)))] if waited(state) else []),
        *([Section("Replays", _replays(state))] if outcomes_of(state) else []),
        Section("Memory plan", _memory(state, records)),
        Section("Eager path", f"{len(eager)} of {len(slots)} parameters took the eager path" + _lines(eager)),
    ]


def _buckets(state: ModelState) -> str:
    rows: list[Sequence[object]] = [("bucket", "size", "dtype", "reduces", "gathers", "slots")]
    for index, bucket in enumerate(state.layout.buckets):
        counts, dtype = state.runtime.bucket(index), str(bucket.dtype).removeprefix("torch.")
        columns = (index, format_size(bucket.nbytes), dtype, counts.reduces, counts.gathers)
        for slot in bucket.slots:
            spec, frozen = (state.layout.slots[slot].spec, "" if state.params[slot].requires_grad else ", frozen")
            shown = columns if slot == bucket.slots[0] else [""] * len(columns)
            rows.append((*shown, f"{spec.name} {list(spec.size)}{frozen}"))
    return table(rows, ">><>><")


def _schedule(state: ModelState) -> str:
    config, rows = state.config, [("phase", "collective", "starts", "of")]
    reduction = "reduce-scatter" if config.shards_state else "all-reduce"
    for phase in ("forward", "backward"):
        plan = state.runtime.agreed_plan(backward=phase == "backward")
        needed = {step.number: step.bucket for step in plan if step.kind == "gather"}
        for step in plan:
            if step.kind == "gather":
                kind, start = "all-gather", f"when bucket {needed[step.start]} is needed"
            elif step.kind == "merge":
                kind, start = "all-reduce between replicas", "after the next reduction starts"
            else:
                kind, start = reduction, "when its gradients are complete"
            rows.append((phase, kind, start, state.layout.buckets[step.bucket].label))
    if config.shards_state and not config.shards_weights:
        trainable = [bucket for bucket in state.layout.buckets if bucket.trainable]
        rows += [("step", "all-gather", "when its shard is updated", bucket.label) for bucket in trainable]
    return table(rows, "<<<<") if rows[1:] else "None yet: the ranks agree on one during their second step."


def _agreement(state: ModelState) -> str:
    labels = "exchanges waited for", "plans announced", "negotiations", "of those, off the plan"
    rows = zip(labels, state.agreement.last_step, state.agreement.so_far(), strict=True)
    notes = [f"latest cause: {state.runtime.latest_miss}"] if state.runtime.latest_miss else []
    if state.is_mesh:
        sent = sum(
            state.runtime.bucket(index).merges * state.layout.shard_numel(index) * bucket.reduce_dtype.itemsize
            for index, bucket in enumerate(state.layout.buckets)
        )
        notes.append(f"all-reduced between replicas so far: {format_size(sent)}")
    return table([("", "last step", "so far"), *rows], "<>>") + _lines(notes)


def _replays(state: ModelState) -> str:
    replays = outcomes_of(state)["replayed"]
    reasons = [
        f"{count} because {reason}" for reason, count in outcomes_of(state).most_common() if reason != "replayed"
    ]
    return f"replays: {replays}, plain runs: {outcomes_of(state).total() - replays}" + _lines(reasons)


def _memory(state: ModelState, records: Sequence[GraphRecord]) -> str:
    if not state.prepared:
        return "None without prepare(): every rank holds all weights, gradients and optimizer state."
    (model, plan), budget = facts.memory_plan(state), facts.budget_of(state)
    usage = facts.memory_usage(state, records)
    sizes = [(kind, format_size(size)) for kind, size in [*usage.items(), ("in all", sum(usage.values()))]]
    notes = [f"budget: {format_size(budget) if budget else 'none, so activations are those of the largest graph'}"]
    if choice := facts.choice(state):
        notes.append(f"the last forward {choice}")
        levels = Counter((each.level, len(each.call.options), each.saved) for each in planners[state].ledger.latest)
        notes += [
            f"  calls that keep {format_size(saved)}, at level {level + 1} of {options}: {count}"
            for (level, options, saved), count in levels.items()
            if options > 1
        ]
    if state.config.shards_weights:
        notes += [f"prefetch: {format_size(plan.prefetch_bytes)}", f"resident buckets: {sorted(plan.resident)}"]
    if plan.local:
        notes.append(f"buckets that stay local inside no_sync(): {sorted(plan.local)}")
    if model.options.offload_optimizer:
        notes.append(f"buckets with optimizer state on the host: {sorted(plan.offloaded)}")
    if model.options.offload_params:
        notes.append(f"buckets with weights and gradients on the host: {sorted(plan.hosted)}")
    if model.options.offload_activations:
        notes.append(f"activations parked on the host: {format_size(plan.parked)}")
    return table(sizes, "<>") + _lines(notes)


def _graphs(states: Sequence[ModelState], records: Sequence[GraphRecord]) -> Iterator[Section]:
    graphs = [
        (f"Graph {number}, {kind}", listings)
        for number, record in enumerate(records)
        for kind, listings in record.listings.items()
    ]
    graphs += [("Graph that ends backward", each.reduced_graph.listings) for each in states if each.reduced_graph]
    for name, listings in graphs:
        yield from (Section(f"{name}, {when}", text) for when, text in listings.items())


def _lines(lines: Sequence[str]) -> str:
    return "".join(f"\n{line}" for line in lines)


def _markup(form: str, sections: Sequence[Section]) -> str:
    return "\n".join(form.format(*map(escape, section)) for section in sections)
