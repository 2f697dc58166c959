"""Rank 0 holds a model from its own loader, and the other ranks hold it on the meta device."""

import pytest
import torch
import torch.distributed as dist
from support import Oracle, Subject, assert_same, assert_same_records, build, device, on_ranks, sgd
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


@pytest.mark.parametrize(("make", "stage"), [(resized, 0), (resized, 3), (encoder, 2), (experts, 3)])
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
def test_the_loaders_settings_arrive_too():
    model = on_rank_0(decoder)
    if dist.get_rank() == 0:
        model.eval().generation_config.num_beams = 3
    deepcompile.prepare(model, None, device=device())
    assert model.generation_config.num_beams == 3
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_lora_layers_on_meta_start_as_peft_starts_them(stage):
    with torch.device("meta"):
        model = with_lora(decoder(hidden_size=8, num_hidden_layers=1), target_modules=["q_proj", "v_proj"])
    deepcompile.prepare(model, None, zero_stage=stage, device=device())
    weights = deepcompile.full_state_dict(model)
    assert [value.any().item() for name, value in weights.items() if "lora_B" in name] == [False, False]
    assert all(value.std() > 0.1 for name, value in weights.items() if "lora_A" in name)
    assert all(value.std() < 0.1 for name, value in weights.items() if "base_layer" in name)


def adapted(base, **options):
    return with_lora(base, modules_to_save=["norm"], **options)


@pytest.mark.parametrize("make", [decoder, tied])
@on_ranks()
def test_a_bases_files_load_under_lora(tmp_path, make):
    base = build(make, seed=1)
    base.model.norm.weight.data.normal_()  # the copy that is trained must get it too
    base.save_pretrained(tmp_path)
    dist.barrier()
    with torch.device("meta"):
        model = adapted(make())
    deepcompile.prepare(model, sgd(model), zero_stage=3, device=device())
    adapters = {key: value for key, value in deepcompile.full_state_dict(model).items() if "lora_" in key}
    deepcompile.load(tmp_path, model, None)
    assert_same(model(**padded_batch(0, 0)).loss, base(**padded_batch(0, 0)).loss)
    assert_same(deepcompile.full_state_dict(model), adapted(base).state_dict() | adapters, tolerance=0)


@on_ranks(1)
def test_files_that_would_leave_a_wrong_base_are_refused(tmp_path):
    build(decoder).save_pretrained(tmp_path)
    for options in ({"use_dora": True}, {"init_lora_weights": "pissa"}):
        with pytest.raises(RuntimeError, match="only into peft's model with plain LoRA"):
            deepcompile.load(tmp_path, adapted(decoder(), **options), None)
    with pytest.raises(RuntimeError, match=r"the file lacks .*layers\.2\..*strict=False"):
        deepcompile.load(tmp_path, adapted(decoder(num_hidden_layers=3)), None)
    with pytest.raises(RuntimeError, match=r"Build the model that was saved\.$"):  # skipping would load nothing
        deepcompile.load(tmp_path, Mlp(), None)
    with torch.device("meta"):
        empty = decoder()
    with pytest.raises(RuntimeError, match=r"Call prepare\(device=\) first"):
        deepcompile.load(tmp_path, empty, None)


@on_ranks()
def test_meta_models_that_their_own_initialisers_would_get_wrong():
    from peft import IA3Config, get_peft_model

    with torch.device("meta"):
        edited, scaled = decoder(), get_peft_model(decoder(), IA3Config())
        torch.nn.init.zeros_(edited.lm_head.weight)
    for model in (edited, scaled):
        with pytest.raises(RuntimeError, match="Pass an init_fn"):
            deepcompile.prepare(model, None, device=device())
