"""Models that DTensor splits, and a run of them beside one eager process that sees the whole batch."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor.debug
from support import assert_same, build, device, snapshot
from support.models import tokens
from support.pretrained import COMMON, VOCABULARY
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import deepcompile

SAMPLES = 4  # in a micro-batch, over all ranks


def mesh_of(**sizes):
    """Clears DTensor's cache too, or results would carry an earlier test's equal mesh, which torch can't trace."""
    torch.distributed.tensor.debug._clear_sharding_prop_cache()
    return dist.init_device_mesh(device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class Blocks(nn.Module):
    """Its vocabulary is odd, so the ranks' parts of it differ in size."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.temperature = nn.Parameter(torch.rand(VOCABULARY) + 0.5)

    def forward(self, input_ids, labels, depth=2):
        hidden = self.embedding(input_ids)
        for block in self.blocks[:depth]:
            hidden = block(hidden)
        return {"loss": nn.functional.cross_entropy((self.head(hidden) * self.temperature).mT, labels)}


def parallelize(model, mesh, use_local_output=True):
    logits = Replicate() if use_local_output else Shard(-1)
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=logits, use_local_output=use_local_output),
    }
    return parallelize_module(model, mesh, plan)


def by_torch(make, folder, **sizes):
    """Returns the split model, its data-parallel mesh, and prepare()'s keywords."""
    mesh = mesh_of(**sizes)
    data = mesh[tuple(name for name in sizes if name != "tp")]
    return parallelize(build(make), mesh["tp"]) if "tp" in sizes else build(make), data, {"mesh": data}


class Experts(nn.Module):
    """Every expert takes every rank's tokens, so that no shape depends on values."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.experts = nn.Linear(8, 12), nn.Linear(12, 8), nn.Parameter(torch.randn(2, 8, 8) / 4)

    def forward(self, hidden):
        hidden, experts = hidden + self.down(self.up(hidden).tanh()), self.experts
        if not isinstance(experts, DTensor):
            return hidden + (hidden @ experts).tanh().sum(0)
        mesh = experts.device_mesh
        everyones = DTensor.from_local(hidden, mesh, [Shard(0)]).redistribute(mesh, [Replicate()])
        own = (everyones.to_local(grad_placements=[Partial()]) @ experts.to_local()).tanh().sum(0)
        return hidden + DTensor.from_local(own, mesh, [Partial()]).redistribute(mesh, [Shard(0)]).to_local()


class Tower(nn.Module):
    """It repeats each token, so that activations outweigh the weights."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.blocks = nn.ModuleList(Experts() for _ in range(8))

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids.flatten()).repeat(64, 1)
        for block in self.blocks:
            hidden = block(hidden)
        return {"loss": nn.functional.cross_entropy(self.head(hidden.view(64, -1, 8).mean(0)), labels.flatten())}


def split_tower(model, mesh):
    parallelize_module(model, mesh["tp"], {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()})
    for block in model.blocks:
        block.experts = nn.Parameter(distribute_tensor(block.experts.detach(), mesh["dp"], [Shard(0)]))
    return model


def with_experts(make, folder, **sizes):
    mesh = mesh_of(**sizes)
    return split_tower(build(make), mesh), mesh["dp"], {"mesh": mesh["dp"]}


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, **COMMON}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(intermediate_size=24, use_cache=False, tie_word_embeddings=True, **SIZES))


def glm():
    from transformers import GlmConfig, GlmForCausalLM

    return GlmForCausalLM(GlmConfig(intermediate_size=24, head_dim=4, use_cache=False, **SIZES))


def moe():
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "norm_topk_prob": True}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(head_dim=4, use_cache=False, initializer_range=0.2, **experts, **SIZES))


def by_transformers(make, folder, tp_plan=None, **sizes):
    pytest.importorskip("transformers.distributed.expert_parallel")
    from transformers.distributed import DistributedConfig

    plain = build(make)
    plain.save_pretrained(folder / "pretrained")
    dist.barrier()
    torch.distributed.tensor.debug._clear_sharding_prop_cache()
    config = DistributedConfig(**sizes, tp_plan=tp_plan)
    model = type(plain).from_pretrained(folder / "pretrained", distributed_config=config).train()
    return model, model._mesh_manager.get_mesh(("dp_replicate", "fsdp")), {}


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2)


def loss_of(model, number, data=None):
    """On the whole batch, or on this rank's share of it."""
    text = (3 + tokens(number, 0, VOCABULARY - 3, SAMPLES, 8)).to(device())
    if data is not None:
        text = text.chunk(data.size())[data.mesh.flatten().tolist().index(dist.get_rank())]
    return model(input_ids=text, labels=text)["loss"]


def eager_steps(make, count):
    """For each step: the gradients' norm, the clipped gradients, and the new weights."""
    model, records = build(make), []
    optimizer = adam(model)
    for step in range(count):
        (loss_of(model, step) + loss_of(model, step + 10)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        grads = snapshot({name: param.grad for name, param in model.named_parameters()})
        optimizer.step()
        optimizer.zero_grad()
        records.append((norm, grads, snapshot(dict(model.state_dict()))))
    return records


def step_like(record, step, model, optimizer, data, tolerance=1e-5):
    with deepcompile.no_sync(model):
        loss_of(model, step, data).backward()
    loss_of(model, step + 10, data).backward()
    assert_same(deepcompile.clip_grad_norm_(model, 0.1), record[0], f"step {step}, norm", tolerance)
    assert_same(deepcompile.full_grads(model), record[1], f"step {step}, gradient", tolerance)
    optimizer.step()
    optimizer.zero_grad()
    assert_same(deepcompile.full_state_dict(model), record[2], f"step {step}, weight", tolerance)


def started(split, make, folder, sizes, compiler=None, **options):
    model, data, keywords = split(make, folder, **sizes)
    optimizer = adam(model)
    deepcompile.prepare(model, optimizer, **keywords | options)
    if compiler:
        deepcompile.compile_blocks(model, options={"compiler": "eager"} if compiler == "eager" else None)
    return model, optimizer, data


def matches_eager(split, make, folder, *legs, steps=2):
    """Each leg has a mesh's sizes and keywords for started(). It resumes from the last leg's checkpoint."""
    records = eager_steps(make, steps * len(legs))
    for number, (sizes, options) in enumerate(legs):
        model, optimizer, data = started(split, make, folder, sizes, **options)
        if number:
            deepcompile.load(folder / "saved", model, optimizer)
        for step in range(steps * number, steps * (number + 1)):
            step_like(records[step], step, model, optimizer, data)
        deepcompile.save(folder / "saved", model, optimizer)
        if options.get("compiler"):
            assert_blocks_reduce_in_their_graphs(model)
    plain = build(make)
    deepcompile.load(folder / "saved", plain, None)
    assert_same(dict(plain.state_dict()), records[-1][2], "the plain model")


def assert_blocks_reduce_in_their_graphs(model):
    from deepcompile._backend.records import records_of
    from deepcompile._zero.registry import prepared_state

    breaks = [each.graph_break or "" for each in records_of(model.parameters())]
    assert not any("mesh/local.py" in each for each in breaks), breaks
    state = prepared_state(model, "the test")
    eager = [slot.name for slot, took in zip(state.layout.slots, state.runtime.took_eager_path, strict=True) if took]
    assert not [name for name in eager if "blocks" in name or "layers" in name]
