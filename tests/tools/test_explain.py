"""explain(), its page, and the names in profiles."""

import html.parser
import math
import re
from unittest import mock

import pytest
import torch
from support import ALONE, MODES, STAGES, TINY_BUCKET_MB, compiled, on_ranks, start, train
from support.models import Heads, Mlp, Model, Ragged, Stack, tokens
from torch import nn

import deepcompile
from deepcompile._features.tools.explain import link_advice

MARKUP = "<script>alert('$title')</script>&{0}"


class HalfEager(Mlp):
    def forward(self, x):
        return self.eager_part(self.first(x).tanh()).square().mean()

    @torch.compiler.disable
    def eager_part(self, x):
        return self.last(x)


class Marked(Model):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({MARKUP: nn.Linear(6, 6), "plain": nn.Linear(6, 6)})

    def forward(self, x):
        return self.parts["plain"](self.parts[MARKUP](x)).square().mean()


class Embedded(Stack):
    def __init__(self):
        super().__init__(depth=40)
        self.embedding = nn.Embedding(11, 6)

    def batch(self, step, rank):
        return (tokens(step, rank, 11, 4),)

    def forward(self, text):
        return super().forward(self.embedding(text))


class Wide(Mlp):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 600), nn.Linear(600, 600)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def sections(model):
    parts = re.split(r"^== (.*) ==\n", str(deepcompile.explain(model)), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def summary_of(model):
    """Without the advice on the link, which follows from timings. NCCL ranks on one GPU have a slow one."""
    with mock.patch.object(link_advice, "_WORTH_SAYING", math.inf):
        return deepcompile.explain(model).summary()


def advice(model):
    summary = summary_of(model)
    lines = summary.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100, summary
    return [" ".join(each.split()) for each in summary.split("\n- ")[1:]]


@on_ranks()
def test_the_summary_of_a_deep_model_in_good_order():
    run = start(2, Embedded, compiler=None)
    deepcompile.compile_blocks(run.model, options={"compiler": "eager"})
    assert advice(run.model) == ["The counts settle after 3 steps. Call explain() again then."]
    train(run)
    report = deepcompile.explain(run.model)
    rows = dict(re.findall(r"^(\w+ ?\w+)  +(.*)", report.summary(), re.MULTILINE))
    assert rows["setup"] == dict(report.sections)["Setup"]
    assert rows["weights"] == "1,746 in 81 parameters, 1,746 trainable"
    assert rows["graphs"] == "1 compiled, 0 with a break" and rows["eager path"] == "1 of 81 parameters"
    assert re.search(r"in all +(.*)", str(report))[1] + " planned" in rows["memory"]
    assert not advice(run.model) and summary_of(run.model).endswith("No advice.")


# The set-up, a part of each piece of advice that it gets, and the change that silences them.
ADVICE = {
    "eager": ({"model": HalfEager}, ["fullgraph=True", "last.weight and 1 more"], {"model": Mlp}),
    "uncompiled": ({"compiler": None}, ["compile_blocks"], {"compiler": "eager"}),
    "recompiles": ({"model": Ragged, "compile_args": {"dynamic": False}}, ["5 graphs"], {"compile_args": {}}),
    "debug": ({"debug": True}, ["Debug mode"], {"debug": False}),
    "one bucket": ({"model": Wide}, ["lower bucket_mb"], {"bucket_mb": 0.5}),
    "gathers": ({"stage": 3}, ["memory_budget"], {"memory_budget": "auto"}),
    "paths": (
        {"stage": 3, "model": Heads, "bucket_mb": TINY_BUCKET_MB},
        ["left the plan", "memory_budget"],
        {"stage": 2},
    ),
}


@pytest.mark.parametrize("case", ADVICE)
@on_ranks()
def test_advice_comes_and_goes_with_its_cause(case):
    options, expected, remedy = ADVICE[case]
    for changes, parts in [({}, expected), (remedy, [])]:
        torch.compiler.reset()
        run = start(**{"stage": 2} | options | changes)
        train(run, steps=5)
        given = advice(run.model)
        assert len(given) == len(parts) and all(map(str.__contains__, given, parts)), given


@on_ranks(cpu=True)
def test_the_summary_says_why_calls_were_not_replayed():
    run = start(2)
    step = deepcompile.capture(lambda: train(run, steps=1))
    for _ in range(8):
        step()
    assert "0 of 8 calls" in deepcompile.explain(run.model).summary()
    assert advice(run.model) == ["A captured function ran plainly 7 times, because the model is not on a GPU."]


@pytest.mark.parametrize("stage", MODES)
@on_ranks()
def test_one_rank_alone_can_explain(stage):
    run = start(stage, Stack, bucket_mb=TINY_BUCKET_MB)
    train(run)
    if run.rank == 1:
        report = sections(run.forward)
        assert report == sections(run.model)
        assert "rank 1 of 2" in report["Setup"] and "after 3 steps" in report["Setup"]
        assert report["Setup"].strip() in deepcompile.explain(run.model).summary()
        assert all(name in report["Buckets"] for name, _ in run.model.named_parameters())
        collectives = {tuple(line.split()[:2]) for line in report["Schedule"].strip().splitlines()[1:]}
        assert collectives == {
            1: {("backward", "reduce-scatter"), ("step", "all-gather")},
            2: {("backward", "reduce-scatter"), ("step", "all-gather")},
            3: {("forward", "all-gather"), ("backward", "all-gather"), ("backward", "reduce-scatter")},
        }.get(stage, {("backward", "all-reduce")})
        assert ("optimizer state  " in report["Memory plan"]) == (stage != ALONE)
        assert "reduce_grad" not in report["Graph 0, backward, as traced"]
        assert report["Graph 0, backward, after pass 1, reduce_grads"].count("dc.reduce_grad(") == 6
        assert ("dc.allgather_param" in "".join(report.values())) == (stage == 3)
    train(run, steps=1)  # the ranks are still in step


@on_ranks()
def test_breaks_and_eager_gradients_are_named():
    run = start(2, HalfEager, grad_transform=torch.tanh)
    train(run, steps=1)
    report = sections(run.model)
    assert report["Eager path"].strip().splitlines()[1:] == ["last.weight", "last.bias"]
    assert re.search(r"graph 0: .*disable.* at .*test_explain.py:\d+", report["Graph breaks"])
    assert report["Graph that ends backward, as traced"].count("dc.wait_grad") == 4


@on_ranks(world=1)
def test_a_warm_cache_explains_the_same():
    reports, counters = [], torch._dynamo.utils.counters["aot_autograd"]
    for _ in range(2):
        torch.compiler.reset()
        hits = counters["autograd_cache_hit"]
        run = start(2, compiler="inductor")
        train(run, steps=1)
        reports.append(sections(run.model))
    assert counters["autograd_cache_hit"] > hits
    assert reports[0] == reports[1] and "dc.reduce_grad" in "".join(reports[1].values())


def test_a_model_that_never_ran_and_one_that_is_none(tmp_path):
    assert "not prepared" in sections(compiled(Mlp()))["Buckets"]
    assert "not prepared" in deepcompile.explain(Mlp()).summary()
    deepcompile.explain(Mlp()).save(tmp_path / "page.html")
    assert "No step has run yet" in Page(tmp_path / "page.html").text
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        deepcompile.explain("model")


@pytest.mark.parametrize("stage", [ALONE, 2, 3])
@on_ranks()
def test_the_page_stands_alone_and_keeps_names_as_text(stage, tmp_path):
    run = start(stage, Marked, bucket_mb=TINY_BUCKET_MB)
    train(run)
    deepcompile.explain(run.model).save(path := tmp_path / f"{run.rank}.html")
    page = Page(path)
    assert f"parts.{MARKUP}.weight" in page.text
    assert deepcompile.explain(run.model).summary().partition("\n")[2] in page.text
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & set(attributes)]
    bars = [attributes["class"] for tag, attributes in page.tags if tag == "rect"]
    assert bars.count("backward") == 1 and bars.count("reduce") == (1 if stage == ALONE else 4)
    assert ("gather" in bars) == ("step" in bars) == (stage != ALONE)
    curves = {attributes["class"]: attributes["points"] for tag, attributes in page.tags if tag == "polygon"}
    assert curves["gradients"] != curves["state"]
    assert (curves["gathered"] != curves["gradients"]) == (stage == 3)


@pytest.mark.parametrize("stage", STAGES)
@on_ranks()
def test_profiles_name_collectives_and_waits(stage):
    run = start(stage, bucket_mb=TINY_BUCKET_MB)
    train(run, steps=2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(run, steps=1)
    names = {event.name for event in profile.events()}
    for collective in ["reduce-scatter", "all-gather"] if stage else ["all-reduce"]:
        assert f"deepcompile: {collective} of bucket 1 (last.weight)" in names
        assert f"deepcompile: wait for {collective} of bucket 1 (last.weight) on rank {run.rank}" in names
    assert "dc::reduce_grad" in names
