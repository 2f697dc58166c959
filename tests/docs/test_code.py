"""Runs the manual's Python. The README's script runs as printed, and every other block on two ranks of the pool.

A block may use the names of `given()` without defining them. Its model is prepared for it unless it does that itself.
"""

import contextlib
import json
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from frameworks.trainers import arguments, fresh_accelerate, texts
from pages import CHECKOUT, PAGES, README, blocks
from support import assert_same, build
from support.models import WIDTH, Stack, randn
from support.pretrained import VOCABULARY, decoder, padded_batch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from usage.commands import GLOO, run

import deepcompile
from deepcompile._backend import compilers

SCRIPT = blocks(README, "python")[0]
DEEPSPEED_CONFIG = {"train_batch_size": 8, "optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2}}
TRAINS = re.compile(r"\.(step|train|fit)\(")
PREPARES = re.compile(r'(prepare|initialize|with_zero|Strategy)\(.+\)|backend="deepcompile"')


def cases(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, language), start=1)
        if code != SCRIPT
    ]


class Normed(Stack):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)

    def forward(self, x):
        return super().forward(self.norm(x))


def lightning_module():
    import lightning

    class Module(Normed, lightning.LightningModule):
        def training_step(self, batch):
            return self(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    return Module()


def for_transformers(code):
    import transformers

    model = build(decoder)
    if dist.get_rank() == 0:
        model.save_pretrained("downloads/llama")
    dist.barrier()
    loader = [transformers.BatchEncoding(padded_batch(0, dist.get_rank()))] * 2
    names = {"model": model, "loader": loader, "data": texts(16), "name": "downloads/llama"}
    names |= {name: getattr(transformers, name) for name in re.findall(r"\b(?:Auto\w+|Trainer)\b", code)}
    return names | {"new_size": VOCABULARY + 3, "args": arguments("out", max_steps=2)}


def given(code):
    batches = [randn(step, dist.get_rank(), 4, WIDTH) for step in range(3)]
    names = {"torch": torch, "deepcompile": deepcompile, "device": torch.device("cpu"), "step": 0}
    names |= {"model": build(Normed), "dataset": randn(0, 0, 16, WIDTH)}
    names |= {"x": batches[0], "loader": batches, "micro_batches": batches}
    if "lightning" in code:
        names |= {"model": build(lightning_module), "loader": torch.utils.data.DataLoader(names["dataset"], 4)}
    elif re.search(r"Trainer|CausalLM|\*\*batch", code):
        names |= for_transformers(code)
    names["optimizer"] = torch.optim.AdamW(names["model"].parameters())
    return names | {"scheduler": torch.optim.lr_scheduler.ExponentialLR(names["optimizer"], 0.9)}


@contextlib.contextmanager
def as_a_job(folder):
    """In a folder of its own and without Inductor's wait. The pool keeps its process group."""

    def without_inductor(graph, inputs, rewriter, settings):
        return compilers.compile_eagerly(graph, inputs, rewriter)

    with (
        contextlib.chdir(folder),
        mock.patch.object(compilers, "_compile_with_inductor", without_inductor),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        yield


def run_block(code, folder):
    if "Accelerator" in code or "Trainer" in code:
        fresh_accelerate()
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), LOCAL_WORLD_SIZE="2", TORCHELASTIC_RUN_ID="docs")
    with as_a_job(folder):
        names = given(code)
        model, before = names["model"], deepcompile.full_state_dict(names["model"])
        if not PREPARES.search(code):
            deepcompile.prepare(model, names["optimizer"])
        exec(code.replace("32768", "8"), names)  # a long sequence would only take time
        if "def job(" in code:
            model, batch = names["job"](dist.get_rank())
            assert model(**batch).loss.shape == ()
        after = deepcompile.full_state_dict(names["model"])
        assert "not prepared" not in deepcompile.explain(names["model"]).summary()
        assert all(value.isfinite().all() for value in after.values())
        if TRAINS.search(code):
            assert not any(map(torch.equal, before.values(), after.values()))
        return after


@pytest.mark.parametrize("code", cases("python"))
def test_a_block_runs_and_leaves_the_ranks_with_one_model(cpu_ranks, code, tmp_path):
    if torch.cuda.is_available() and re.search("cuda.is_available|lightning", code):
        pytest.skip("it would take a GPU for each rank")
    (tmp_path / "ds_config.json").write_text(json.dumps(DEEPSPEED_CONFIG))
    first, second = cpu_ranks.run(run_block, code, tmp_path)
    assert_same(first, second, tolerance=0)


def test_the_first_loop_resumes(cpu_ranks, tmp_path):
    [code] = blocks(CHECKOUT / "docs/getting-started.md", "python")
    longer, whole = code.replace("range(done, 3)", "range(done, 4)"), tmp_path / "whole"
    whole.mkdir()
    shorter = cpu_ranks.run(run_block, code, tmp_path)[0]
    resumed = cpu_ranks.run(run_block, "model.norm.weight.data += 1  # load() undoes this\n" + longer, tmp_path)[0]
    assert_same(resumed, cpu_ranks.run(run_block, longer, whole)[0], tolerance=0)
    assert not torch.equal(resumed["norm.weight"], shorter["norm.weight"])


class WithPositions(nn.Module):
    """The gradient of `positions` is also that of the layer before it."""

    def __init__(self):
        super().__init__()
        self.layer, self.positions = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.randn(4, WIDTH))

    def forward(self, x):
        return (self.layer(x) + self.positions).square().mean()


def capped_gradients(code):
    model, plain, x = build(WithPositions), build(WithPositions), randn(0, dist.get_rank(), 4, WIDTH)
    optimizer = torch.optim.SGD(model.parameters())
    exec(code, {"torch": torch, "deepcompile": deepcompile, "model": model, "optimizer": optimizer})
    torch.compile(model, backend="deepcompile", options={"compiler": "eager"})(x).backward()
    plain(x).backward()
    assert plain.positions.grad.max() > 0.01
    for param in plain.parameters():
        dist.all_reduce(param.grad.clamp_(max=0.01).div_(2))
    assert_same(deepcompile.full_grads(model), {name: param.grad for name, param in plain.named_parameters()})


def test_the_manuals_pass_leaves_the_chain_rule_alone(cpu_ranks):
    cpu_ranks.run(capped_gradients, *blocks(CHECKOUT / "docs/passes.md", "python"))


def run_side(diff, left_out, folder):
    code = "".join(line[1:] for line in diff.splitlines(keepends=True) if not line.startswith(left_out))
    names = given(code) | {"DistributedDataParallel": nn.parallel.DistributedDataParallel, "fully_shard": fully_shard}
    names |= {"get_model_state_dict": get_model_state_dict, "StateDictOptions": StateDictOptions}
    with as_a_job(folder):
        exec(code, names)
    return names["weights"]


@pytest.mark.parametrize("diff", cases("diff"))
def test_a_moved_script_trains_to_the_same_weights(cpu_ranks, diff, tmp_path):
    before, after = (cpu_ranks.run(run_side, diff, left_out, tmp_path)[0] for left_out in "+-")
    assert_same(after, before)
    assert not torch.equal(after["norm.weight"], torch.ones(WIDTH))


def test_the_readme_script_learns(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    losses = [float(each) for each in re.findall(r"loss (\S+)", run(GLOO, "train.py", cwd=tmp_path))]
    assert len(losses) == 6 and losses[-1] < losses[0] / 10
