"""Tensor and expert parallelism beside ZeRO, against one eager process."""

import copy
import math
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mesh.split_models import (
    Block,
    Blocks,
    Tower,
    adam,
    by_torch,
    by_transformers,
    eager_steps,
    glm,
    llama,
    loss_of,
    matches_eager,
    mesh_of,
    moe,
    parallelize,
    started,
    step_like,
    with_experts,
)
from support import TINY_BUCKET_MB, assert_same, build, by_shapes_alone, compiled, device, on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import deepcompile
from deepcompile._features.budget.planner import planners
from deepcompile._features.offload import activations
from deepcompile._zero.registry import prepared_state


def leg(sizes, stage, **options):
    return sizes, {"zero_stage": stage, **options}


@on_ranks(4)
def test_columns_rows_and_sequences_through_all_stages_and_meshes(tmp_path):
    legs = [
        leg({"dp": 2, "tp": 2}, 3, bucket_mb=TINY_BUCKET_MB, compiler="inductor"),
        leg({"dp": 1, "tp": 4}, 2),
        leg({"replicate": 2, "shard": 2}, 3),
        leg({"dp": 2, "tp": 2}, 0),
        leg({"tp": 2, "dp": 2}, 1, debug=True),
    ]
    matches_eager(by_torch, Blocks, tmp_path, *legs)


@on_ranks(4)
def test_a_llama_by_its_own_plan(tmp_path):
    compiler = "inductor" if torch.__version__ >= "2.13" else "eager"  # 2.11's fails on a symbolic, uneven shard
    legs = leg({"fsdp_size": 2, "tp_size": 2}, 2, compiler=compiler), leg({"tp_size": 4}, 3)
    matches_eager(by_transformers, llama, tmp_path, *legs)


@on_ranks(4)
def test_experts_over_two_and_four_ranks(tmp_path):
    legs = [
        leg({"fsdp_size": 4, "ep_size": 2}, 3, compiler="inductor"),
        leg({"fsdp_size": 4, "ep_size": 4}, 2),
        leg({"fsdp_size": 4, "ep_size": 2}, 0),
        leg({"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2}, 3, debug=True),
        leg({"fsdp_size": 2, "tp_size": 2, "ep_size": 4}, 1),
    ]
    matches_eager(by_transformers, moe, tmp_path, *legs, steps=1)


@on_ranks()
def test_a_loaded_model_checkpoints_activations_evaluates_generates_and_saves_itself(tmp_path):
    for sizes in [{"tp_size": 2, "ep_size": 2}, {"fsdp_size": 2, "ep_size": 2}]:
        model, data, _ = by_transformers(moe, tmp_path, **sizes)
        model.gradient_checkpointing_enable()
        deepcompile.prepare(model, optimizer := adam(model), zero_stage=3)
        step_like(eager_steps(moe, 1)[0], 0, model, optimizer, data)
        model.save_pretrained(tmp_path / "trained")
        dist.barrier()
        plain = type(model).from_pretrained(tmp_path / "trained").to(device())
        assert_same(dict(plain.state_dict()), deepcompile.full_state_dict(model), tolerance=0)
        with torch.inference_mode() if torch.__version__ >= "2.13" else torch.no_grad():  # for 2.11's all-to-all
            assert_same(loss_of(model.eval(), 1), loss_of(plain, 1))
        prompt, length = torch.tensor([[3, 4]], device=device()), 1 + 2 * data.get_local_rank("fsdp")
        assert torch.equal(*(each.generate(prompt, max_new_tokens=length) for each in (model, plain)))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.11 can't gather an interleaved DTensor")
@on_ranks(4)
def test_interleaved_shards_have_their_true_places_unless_transformers_misloads_them(tmp_path):
    names, both = ("model.layers.*.mlp.gate_up_proj", "model.layers.*.mlp.down_proj"), {"fsdp_size": 2, "tp_size": 2}
    # The first gives a rank two stretches of a fused matrix.
    packed = {"tp_plan": dict(zip(names, ["packed_colwise", "rowwise"], strict=True))}
    remedy = {"tp_plan": dict(zip(names, ["colwise_gather_output", "rowwise_split_input"], strict=True))}
    with pytest.raises(ValueError, match=r'gate_up_proj is "packed_colwise".*"colwise_gather_output"'):
        started(by_transformers, glm, tmp_path, both | packed)
    legs = leg(both | remedy, 2), leg({"tp_size": 4} | packed, 3), leg({"tp_size": 4} | packed, 1)
    matches_eager(by_transformers, glm, tmp_path, *legs, steps=1)


class Tied(Blocks):
    """It also has frozen parameters and both kinds of checkpoint, and may leave its logits split."""

    def __init__(self):
        super().__init__()
        self.head.weight = self.embedding.weight
        self.blocks[0].up.weight.requires_grad_(False)

    def forward(self, input_ids, labels=None):
        hidden = self.embedding(input_ids)
        for block, is_reentrant in zip(self.blocks, [False, True], strict=True):
            hidden = checkpoint(block, hidden, use_reentrant=is_reentrant) if self.training else block(hidden)
        logits = self.head(hidden).flatten(0, 1)
        return logits if labels is None else {"loss": nn.functional.cross_entropy(logits, labels.flatten())}


@on_ranks(4)
def test_tied_and_frozen_weights_under_loss_parallel_and_inference_mode():
    mesh, plain, text = mesh_of(dp=2, tp=2), build(Tied).eval(), torch.arange(8, device=device())[None]
    model = parallelize(build(Tied), mesh["tp"], use_local_output=False)
    model.head.weight = model.embedding.weight  # torch has given each its own
    model.blocks[0].up.weight.requires_grad_(False)
    deepcompile.prepare(model, optimizer := adam(model), zero_stage=3, mesh=mesh["dp"])
    for block in model.blocks:
        block.compile(backend="deepcompile", options={"compiler": "eager"})
    for step, record in enumerate(eager_steps(Tied, 2)):
        with loss_parallel():
            step_like(record, step, model.train(), optimizer, mesh["dp"])
        plain.load_state_dict(record[2])
        with torch.inference_mode():
            assert_same(model.eval()(text).full_tensor(), plain(text))


@on_ranks(4)
def test_auto_with_all_offloads_and_recomputing_beside_columns_and_experts(tmp_path):
    options = {"zero_stage": "auto", "offload_params": True, "offload_optimizer": True, "memory_budget": "800KiB"}
    with by_shapes_alone(), mock.patch.object(activations, "_CHUNK", 2**16):
        model, optimizer, data = started(with_experts, Tower, tmp_path, {"dp": 2, "tp": 2}, "eager", **options)
        for step, record in enumerate(eager_steps(Tower, 3)):
            step_like(record, step, model, optimizer, data)
    report = str(deepcompile.explain(model))
    for expected in ("DTensor splits over 4", "recomputes", "state on the host: [0", "gradients on the host: [0"):
        assert expected in report
    assert any(entry.gone for entry in planners[prepared_state(model, "the test")].ledger.latest)


@on_ranks(4)
def test_experts_are_sharded_over_their_holders_and_the_budget_knows(tmp_path):
    options = {"zero_stage": 3, "param_dtype": torch.bfloat16, "memory_budget": "1GiB", "offload_optimizer": True}
    for ep_size in (2, 4):
        sizes = {"fsdp_size": 4, "ep_size": ep_size}
        model, optimizer, data = started(by_transformers, moe, tmp_path, sizes, **options)
        loss_of(model, 0, data).backward()
        optimizer.step()
        state = prepared_state(model, "the test")
        held, memory = sum(flat.nbytes for flat in state.weights.flats), planners[state]
        assert held == memory.model.usage(memory.plan)["weights"]
        assert held == pytest.approx(sum(2 * each.numel() for each in build(moe).parameters()) / 4, rel=0.1)
        assert "experts" in str(deepcompile.explain(model))


@pytest.mark.parametrize("stage", [0, 3])
@on_ranks(4)
def test_stock_idioms_see_the_whole_model(tmp_path, stage):
    def seeded_apart(make, folder, **sizes):
        model, data, keywords = by_torch(make, folder, **sizes)
        model.temperature.data += dist.get_rank()
        return model, data, keywords

    plain = build(Blocks)
    model, optimizer, data = started(seeded_apart, Blocks, tmp_path, {"dp": 2, "tp": 2}, zero_stage=stage)
    loss_of(plain, 0).backward()
    loss_of(model, 0, data).backward()
    for order in (2, math.inf):
        assert_same(*(nn.utils.clip_grad_norm_(each.parameters(), 0.1, order) for each in (model, plain)))

    scaler = torch.amp.GradScaler(device().type)
    scaler.scale(loss_of(model, 1, data)).backward()
    model.head._parameters["bias"].grad.mul_(math.inf if dist.get_rank() % 2 else 1)
    scaler.step(optimizer)
    assert_same(deepcompile.full_state_dict(model), dict(plain.state_dict()), "after an overflow in one part")

    assert isinstance(model.head.weight, DTensor) and model.head.weight.shape == plain.head.weight.shape
    assert_same(model.state_dict()["head.weight"].full_tensor(), plain.head.weight)
    assert_same(compiled(lambda: model.blocks[0].up.weight.full_tensor() * 1)(), plain.blocks[0].up.weight)
    other = build(Blocks, seed=1)
    model.load_state_dict(other.state_dict())
    model.load_state_dict(model.state_dict())
    with torch.no_grad(), deepcompile.gathered(model):
        for each in (model, other):
            each.head.weight.mul_(2)
        assert_same(loss_of(model, 0), loss_of(other, 0))
        model.temperature.add_(dist.get_rank())  # rank 0's edit wins
    assert_same(deepcompile.full_state_dict(model), dict(other.state_dict()))


@on_ranks(4)
def test_tensor_parallel_groups_may_take_different_paths(tmp_path):
    plain, text = build(Blocks), torch.arange(8, device=device())[None]
    model, optimizer, data = started(by_torch, Blocks, tmp_path, {"dp": 2, "tp": 2}, zero_stage=3)
    for depths in [(2, 2), (2, 2), (1, 2), (2, 0), (1, 1)]:
        model(text, text, depths[data.get_local_rank()])["loss"].backward()
        sum(plain(text, text, depth)["loss"] / 2 for depth in depths).backward()
        assert_same(deepcompile.full_grads(model), {name: each.grad for name, each in plain.named_parameters()})
        for each in (optimizer, plain):
            each.zero_grad()


@on_ranks(cpu=True, fresh=True)
def test_ranks_that_share_experts_and_part_ways_hear_the_rule(tmp_path):
    sizes = {"fsdp_size": 2, "ep_size": 2}
    model, _, data = started(by_transformers, moe, tmp_path, sizes, zero_stage=3, bucket_mb=TINY_BUCKET_MB)
    prepared_state(model, "the test").ranks.coordinator.channel.timeout = timedelta(seconds=2)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=4), model._mesh_manager.get_mesh("ep").get_group())
    if dist.get_rank() == 1:
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: (model.lm_head.weight.sum(), None)[1])
    with pytest.raises(RuntimeError, match="same parameters in the same order" if dist.get_rank() else None):
        loss_of(model, 0, data)


@on_ranks()
def test_a_pipeline_and_the_plans_of_an_older_transformers_are_refused(tmp_path):
    with pytest.raises(ValueError, match="pipeline parallelism is not supported"):
        started(by_transformers, glm, tmp_path, {"pp_size": 2})
    model, *_ = by_transformers(glm, tmp_path, tp_size=2)
    with mock.patch("transformers.__version__", "5.17.0"), pytest.raises(ValueError, match=r"transformers>=5\.27"):
        deepcompile.prepare(model, None)


@on_ranks(4)
def test_what_cannot_work_is_refused_by_name():
    def refused(text, model, optimizer=None, **options):
        with pytest.raises(ValueError, match=text):
            deepcompile.prepare(model, optimizer, **options)

    mesh = mesh_of(dp=2, tp=2)
    model = parallelize(build(Blocks), mesh["tp"])
    optimizer, data = adam(model), mesh["dp"]
    refused("must be told which ranks get different batches", model)
    layer = parallelize_module(build(Block), mesh["tp"], {"up": ColwiseParallel()})
    refused("up.weight is tensor-parallel over ranks that mesh= says", layer, mesh=mesh)
    refused("pipeline parallelism is not supported", model, mesh=mesh_of(pp=2, dp=1, tp=2)["dp"])
    refused("Muon needs whole tensors", model, torch.optim.Muon([next(model.head.parameters())]), mesh=data)
    refused("Leave those out", model, mesh=data, shard_size=2)
    refused("mesh must be a DeviceMesh", model, mesh=mesh_of(a=1, b=2, c=2))
    layer.peft_config = {}
    refused("PEFT's adapters", layer, mesh=data)
    refused("on the meta device", parallelize(Blocks().to("meta"), mesh["tp"]), mesh=data, device=device())

    deepcompile.prepare(model, optimizer, mesh=data)
    step_like(eager_steps(Blocks, 1)[0], 0, model, optimizer, data)
    with pytest.raises(RuntimeError, match="can't be copied or pickled"):
        copy.deepcopy(model)
    for get in (lambda: get_model_state_dict(model), lambda: get_optimizer_state_dict(model, optimizer)):
        with pytest.raises(RuntimeError, match=r"Use deepcompile\.save\(\)"):
            get()
