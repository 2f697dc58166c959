"""`deepcompile plan` predicts what a real run does, with no weights."""

import gc
import json
import re

import jobs
import pytest
import torch

import deepcompile
from deepcompile._features.budget import dry_run
from deepcompile._features.tools.cli import main
from deepcompile._zero.registry import prepared_state

WEIGHTS = 5 * jobs.WIDTH**2


@pytest.fixture
def plan(capsys):
    def run(function, *options):
        assert main(["plan", f"{jobs.__file__}:{function}", *map(str, options)]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in options else out

    return run


def test_a_batch_of_keywords(plan):
    result = plan("with_keywords", "--world-size", 2, "--json")
    assert result["parameters"] == jobs.with_keywords(0)[0].num_parameters()
    assert all(stage["memory"]["activations"] > 0 for stage in result["stages"])


def test_each_stage_shards_one_more_kind(plan):
    result = plan("layers", "--world-size", 4, "--param-dtype", "bfloat16", "--json")
    stages = result.pop("stages")
    assert result == {
        "parameters": WEIGHTS,
        "world_size": 4,
        "param_dtype": "bfloat16",
        "memory_budget": None,
    }
    per_weight = [
        [each["memory"][kind] / WEIGHTS for kind in ("weights", "gradients", "optimizer_state")] for each in stages
    ]
    assert per_weight == [[2, 2, 12], [2, 2, 3], [2, 0.5, 3], [1, 0.5, 2]]  # stage 3 keeps only the masters
    for number, stage in enumerate(stages):
        assert list(stage) == [
            "zero_stage",
            "buckets",
            "memory",
            "peak",
            "least_budget",
            "sent_per_step",
            "fits",
        ]
        assert (stage["zero_stage"], stage["fits"]) == (number, None)
        assert max(stage["memory"].values()) < stage["peak"] == stage["least_budget"] <= sum(stage["memory"].values())
    assert [stage["sent_per_step"] for stage in stages[:3]] == [2 * 2 * WEIGHTS * 3 // 4] * 3


def bytes_sent_at_stage_3(function, budget):
    model, args = function(0)
    optimizer = torch.optim.AdamW(model.parameters())
    deepcompile.prepare(model, optimizer, zero_stage=3, memory_budget=budget)
    state, totals = prepared_state(model, "a test"), []
    model.compile(backend="deepcompile", options={"compiler": "eager"})
    for _ in range(4):
        model(*args).backward()
        optimizer.step()
        optimizer.zero_grad()
        counts = [(state.runtime.bucket(index), bucket) for index, bucket in enumerate(state.layout.buckets)]
        totals.append(sum((seen.gathers + seen.reduces) * bucket.nbytes for seen, bucket in counts))
    return (totals[-1] - totals[-2]) // 2  # each of two ranks sends half of a bucket


@pytest.mark.parametrize(
    ("function", "budget"),
    [("layers", None), ("normed_layers", None), ("broken_layers", None), ("layers", "1GiB")],
)
def test_the_traffic_is_that_of_a_real_run(plan, cpu_ranks, function, budget):
    options = ["--memory-budget", budget] if budget else []
    (stage,) = plan(function, "--world-size", 2, "--zero-stage", 3, "--json", *options)["stages"]
    assert cpu_ranks.run(bytes_sent_at_stage_3, getattr(jobs, function), budget) == [stage["sent_per_step"]] * 2


@pytest.mark.parametrize("function", ["layers", "broken_layers"])
def test_activations_add_up_across_graphs(plan, function):
    (stage,) = plan(function, "--world-size", 2, "--zero-stage", 2, "--json")["stages"]
    # The batch and five layers' outputs, plus the temporaries of one layer's backward.
    assert 6 <= stage["memory"]["activations"] / (64 * jobs.WIDTH * 4) < 10


def test_a_trillion_parameters_need_no_memory_to_plan(plan):
    lines = plan("huge", "--world-size", 1024, "--param-dtype", "bf16", "--memory-budget", "8TiB").splitlines()
    assert lines[0].startswith(f"{2**40 + 2 * 2**20 + 1:,} parameters in bfloat16")
    assert lines[-1].split()[-4:] == ["no", "yes", "yes", "yes"]


def test_the_least_budget_is_where_a_job_starts_to_fit(plan):
    options = ["layers", "--world-size", 8, "--zero-stage", 3, "--json"]
    least = plan(*options)["stages"][0]["least_budget"]
    for budget, fits in [(least, True), (least - 1, False)]:
        assert plan(*options, "--memory-budget", budget)["stages"][0]["fits"] is fits


def test_a_job_that_does_not_fit_gets_its_largest_tensors_and_remedies(plan):
    last = plan("layers", "--world-size", 8, "--memory-budget", "1KiB").splitlines()[-1]
    assert re.match(rf"Stage 3 doesn't fit. The largest .*float32\[64, {jobs.WIDTH}\] from jobs.py:\d+", last), last
    assert "a smaller batch" in last and "fused loss" not in last


def test_transformers_builds_no_mask_that_a_real_run_would_not(plan):
    options = "--world-size", 1, "--zero-stage", 0, "--json"
    usual, without = (plan(job, *options)["stages"][0]["peak"] for job in ("long_text", "long_text_without_a_cache"))
    assert usual == without < 2**28  # a mask's bytes


def test_the_peak_does_not_depend_on_when_garbage_is_collected(plan):
    options = "--world-size", 1, "--zero-stage", 0, "--json"
    gc.disable()
    try:
        assert plan("long_text", *options) == plan("long_text_that_collects_garbage", *options)
    finally:
        gc.enable()


def test_attention_with_fewer_heads_of_keys(plan):
    options = "--world-size", 1, "--zero-stage", 0, "--recompute", "--memory-budget", "1KiB"
    assert re.search(r"recomputes .*\d attention", plan("grouped_attention", *options))


def test_long_attention_is_the_first_to_be_kept_also_with_cudnns_kernel(plan, monkeypatch):
    def cudnn(query, key, value, _=0, causal=False, **__):
        output, sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0, causal)
        return output, sums.flatten(2)

    monkeypatch.setattr(dry_run, "_gpu_attention", cudnn)
    arguments = "grouped_attention", "--world-size", 1, "--zero-stage", 0, "--recompute", "--memory-budget"
    choice = plan(*arguments, "4MiB").splitlines()[-1]
    assert "matmul" in choice and "attention" not in choice, choice


def test_attention_with_dropout_is_sized_as_a_fused_kernel(plan):
    (stage,) = plan("long_attention", "--world-size", 1, "--zero-stage", 0, "--json")["stages"]
    one_activation = 2**14 * 64 * 4  # the attention matrix would be 256 of them
    assert 5 * one_activation < stage["memory"]["activations"] < 16 * one_activation
    assert stage["sent_per_step"] == 0
    x = torch.ones(1, 1, 8, 8)
    assert not torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=1.0).any()


def test_a_mesh_has_the_memory_of_one_replica_and_sends_its_shard_between_them(plan, capsys):
    (mesh,) = plan("layers", "--world-size", 8, "--shard-size", 2, "--zero-stage", 3, "--json")["stages"]
    (flat,) = plan("layers", "--world-size", 2, "--zero-stage", 3, "--json")["stages"]
    assert mesh["memory"] == flat["memory"]
    assert (
        mesh["sent_between_replicas"] == mesh["sent_per_step"] - flat["sent_per_step"] == 2 * (4 * WEIGHTS / 2) * 3 / 4
    )
    assert "sent between replicas" in plan("layers", "--world-size", 8, "--shard-size", 2)
    assert main(["plan", f"{jobs.__file__}:layers", "--world-size", "8", "--shard-size", "3"]) != 0
    assert "--shard-size 3 does not divide the 8 ranks" in capsys.readouterr().err


def test_an_optimizer_that_needs_whole_tensors(plan):
    options = "--world-size", 5, "--zero-stage", 2
    ours, usual = (plan(function, *options, "--json")["stages"][0] for function in ("layers_with_muon", "layers"))
    assert ours["memory"]["optimizer_state"] == 4 * jobs.WIDTH**2  # one matrix's momentum
    assert ours["memory"]["optimizer_workspace"] > 0
    assert ours["sent_per_step"] > usual["sent_per_step"]
    assert "Muon, world size 5" in plan("layers_with_muon", *options)


def test_the_time_of_a_step_and_its_limit(plan):
    options = "layers", "--world-size", 8, "--zero-stage", 3, "--json", "--link"
    (slow,), (fast,) = (plan(*options, link, "--micro-batches", 4)["stages"] for link in (0.01, 1e6))
    assert slow["limit"] == "all-gathers"
    assert slow["seconds"]["step"] == pytest.approx(slow["sent_per_step"] / 1e7, rel=0.02)
    assert fast["seconds"]["step"] < slow["seconds"]["step"] / 100
    text = plan("layers", "--world-size", 8, "--zero-stage", "auto", "--link", 0.01, "--micro-batches", 4)
    assert "limited by" in text and "fits 70.65 GiB" in text


@pytest.mark.parametrize("option", [("--link", "0"), ("--link", "nan"), ("--link", "fast"), ("--micro-batches", "0")])
def test_a_bad_link_or_count(option, capsys):
    assert main(["plan", f"{jobs.__file__}:layers", "--world-size", "2", *option]) == 2
    assert f"{option[0]}: must be" in capsys.readouterr().err
