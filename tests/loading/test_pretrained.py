"""Rank 0 holds a model from its own loader, and the other ranks hold it on the meta device."""

import pytest
import torch
import torch.distributed as dist
from support import STAGES, Oracle, Subject, assert_same, assert_same_records, build, device, on_ranks, sgd
from support.models import Mlp
from support.pretrained import decoder, encoder, experts, padded_batch, tied, with_lora

import deepcompile


def resized():
    model = tied()
    model.resize_token_embeddings(29, mean_resizing=False)
    return with_lora(model, modules_to_save=["norm"])


def on_rank_0(make):
    with torch.device("meta" if dist.get_rank() else "cpu"):
        torch.manual_seed(0)
        return make()


def fine_tune(run):
    for step in range(2):
        run.mean(lambda rank, step=step: run.model(**padded_batch(step, rank)).loss).backward()
        run.step()


@pytest.mark.parametrize(("make", "stage"), [(resized, stage) for stage in STAGES] + [(encoder, 2), (experts, 3)])
@on_ranks(world=3)
def test_all_ranks_get_rank_0s_model(make, stage):
    plain, model = build(make), on_rank_0(make)
    oracle, run = Oracle(plain, sgd(plain)), Subject(model, sgd(model), stage, None, device=device())
    fine_tune(oracle)
    fine_tune(run)
    assert_same_records(run, oracle)


@on_ranks()
def test_a_tensor_that_is_no_buffer_arrives_too():
    model = on_rank_0(Mlp)
    model.scale = torch.full([2], 3.0, device=model.first.weight.device)
    deepcompile.prepare(model, None, device=device())
    assert model.scale.tolist() == [3, 3]


@on_ranks()
def test_values_on_another_rank_than_0_are_refused():
    with torch.device("cpu" if dist.get_rank() else "meta"):
        model = Mlp()
    with pytest.raises(RuntimeError, match="give rank 0 values"):
        deepcompile.prepare(model, None, device=device())


@on_ranks()
def test_a_new_head_is_refused_with_the_ways_out(tmp_path):
    from transformers import AutoModelForSequenceClassification

    saved = build(decoder)
    if dist.get_rank() == 0:
        saved.save_pretrained(tmp_path)
    model = AutoModelForSequenceClassification.from_config(saved.config)
    deepcompile.prepare(model, None, zero_stage=3, device=device())
    expected = deepcompile.full_state_dict(model) | saved.state_dict()
    del expected["lm_head.weight"]
    with pytest.raises(RuntimeError, match=r"score\.weight.*lm_head\.weight.*strict=False.*from_pretrained"):
        deepcompile.load(tmp_path, model, None)
    with pytest.warns(UserWarning, match=r"Missing in the file: score\.weight\. Not in the model: lm_head\.weight"):
        deepcompile.load(tmp_path, model, None, strict=False)
    assert_same(deepcompile.full_state_dict(model), expected, tolerance=0)


@on_ranks()
def test_a_checkpoint_loads_in_part_without_strict(tmp_path):
    saved, model = build(Mlp), build(Mlp, seed=1)
    saved.register_buffer("count", torch.ones(1))
    model.extra = torch.nn.BatchNorm1d(2, device=device())
    for each in (saved, model):
        deepcompile.prepare(each, None, zero_stage=3)
    deepcompile.save(tmp_path, saved, None)
    expected = deepcompile.full_state_dict(model) | deepcompile.full_state_dict(saved)
    del expected["count"]
    with pytest.warns(UserWarning, match=r"extra\.bias.*Not in the model: count"):
        deepcompile.load(tmp_path, model, None, strict=False)
    assert_same(deepcompile.full_state_dict(model), expected, tolerance=0)


@on_ranks(cpu=True)
def test_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    folder = tmp_path / "base"
    build(lambda: decoder(hidden_size=64, intermediate_size=64)).save_pretrained(folder)
    dist.barrier()

    def make():
        four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return with_lora(AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits)).train()

    plain, model = build(make), build(make)
    oracle, run = Oracle(plain, sgd(plain)), Subject(model, sgd(model), 3, None)
    deepcompile.compile_blocks(model, options={"compiler": "eager"})
    fine_tune(oracle)
    fine_tune(run)
    assert_same_records(run, oracle)
    deepcompile.save(tmp_path / "saved", model, run.optimizer)
    again = Subject(fresh := build(make), sgd(fresh), 2, None)
    deepcompile.load(tmp_path / "saved", fresh, again.optimizer)
    assert_same(again.weights(), run.weights(), tolerance=0)


@on_ranks()
def test_the_loaders_settings_arrive_too():
    model = on_rank_0(decoder)
    if dist.get_rank() == 0:
        model.eval().generation_config.num_beams = 3
    deepcompile.prepare(model, None, device=device())
    assert model.generation_config.num_beams == 3
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("compiler", [None, "eager"])
@on_ranks()
def test_resizing_embeddings_after_prepare(stage, compiler):
    model = build(tied)
    run = Subject(model, sgd(model), stage, compiler)
    torch.manual_seed(0)
    model.resize_token_embeddings(40, mean_resizing=False)
    with pytest.raises(RuntimeError, match=r"embed_tokens\.weight was resized.*Resize it before"):
        run.forward(**padded_batch(0, run.rank)).loss.backward()
