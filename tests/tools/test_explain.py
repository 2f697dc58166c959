"""explain(), its page, and the names in profiles."""

import html.parser
import re

import pytest
import torch
from support import ALONE, MODES, STAGES, TINY_BUCKET_MB, compiled, on_ranks, start, train
from support.models import Mlp, Model, Stack
from torch import nn

import deepcompile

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


@pytest.mark.parametrize("stage", MODES)
@on_ranks()
def test_one_rank_alone_can_explain(stage):
    run = start(stage, Stack, bucket_mb=TINY_BUCKET_MB)
    train(run)
    if run.rank == 1:
        report = sections(run.forward)
        assert report == sections(run.model)
        assert "rank 1 of 2" in report["Setup"] and "after 3 steps" in report["Setup"]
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
