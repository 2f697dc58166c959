"""A loop that is written for Accelerate, with ZeRO and with DDP."""

import contextlib
import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same, build, device, on_ranks
from support.models import WIDTH, Block, Stack, randn
from support.pretrained import decoder, padded_batch, tied
from trainers import fresh_accelerate

import deepcompile
from deepcompile._zero.ranks.ranks import Ranks


def accelerator_of(zero, **options):
    import accelerate

    from deepcompile.integrations.accelerate import Accelerator

    fresh_accelerate()
    options = {"cpu": device().type == "cpu", "gradient_accumulation_steps": 2} | options
    if zero is None:
        return accelerate.Accelerator(**options)
    return Accelerator(zero=zero, dynamo_backend="aot_eager", **options)


class Loop:
    """Two models in a row, with one optimizer for both or with one each."""

    def __init__(self, zero, shared=False, one_by_one=None, factored=False):
        self.accelerator = accelerator_of(zero)
        models = [build(Block), build(Stack)]
        groups = [torch.nn.ModuleList(models)] if shared else models
        optimizers = [torch.optim.AdamW(each.parameters(), 0.05, eps=0.01) for each in groups]
        if factored:
            optimizers = [torch.optim.Adafactor(each.parameters(), 0.05) for each in groups]
        objects = [*models, *optimizers, torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]
        if one_by_one:
            prepared = {number: self.accelerator.prepare(objects[number]) for number in one_by_one}
            objects = [prepared[number] for number in sorted(prepared)]
        else:
            objects = self.accelerator.prepare(*objects)
        self.first, self.last, *self.optimizers, self.scheduler = objects

    def train(self, turns):
        norms = {}
        for turn in turns:
            with self.accelerator.accumulate(self.first, self.last):
                x = randn(turn, self.accelerator.process_index, 4, WIDTH).to(device())
                self.accelerator.backward(self.last(self.first(x)))
                if self.accelerator.sync_gradients:
                    norms[f"whole {turn}"] = self.accelerator.clip_grad_norm_(self.last.parameters(), 0.5)
                    norms[f"part {turn}"] = self.accelerator.clip_grad_norm_(list(self.first.parameters())[:1], 0.5)
                for optimizer in self.optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                self.scheduler.step()
        return norms | self.accelerator.get_state_dict(self.first) | self.accelerator.get_state_dict(self.last)


@pytest.mark.parametrize(
    ("stage", "options"),
    [(1, {}), (3, {"shared": True}), (2, {"factored": True, "one_by_one": [0, 2, 3, 1, 4]})],
)
@on_ranks()
def test_training_saving_and_resuming(tmp_path, stage, options):
    theirs, ours = Loop(None, **options), Loop({"zero_stage": stage}, **options)
    assert_same(ours.train(range(4)), theirs.train(range(4)))
    ours.accelerator.save_state(tmp_path / "zero")
    theirs.accelerator.save_state(tmp_path / "ddp")
    expected = theirs.train(range(4, 8))
    for name in ("zero", "ddp"):
        resumed = Loop({"zero_stage": stage}, **options)
        resumed.accelerator.load_state(tmp_path / name)
        assert_same(resumed.train(range(4, 8)), expected, name)


@on_ranks()
def test_models_that_share_an_optimizer_come_together():
    with pytest.raises(RuntimeError, match=r"one accelerator\.prepare\(\) call"):
        Loop({}, shared=True, one_by_one=range(4))


@on_ranks(cpu=True)
def test_ranks_that_would_train_alone_are_refused():
    from deepcompile.integrations.accelerate import Accelerator

    if torch.cuda.is_available():
        pytest.skip("Accelerate would take the GPU")
    fresh_accelerate()
    with pytest.raises(RuntimeError, match=r"Accelerator\(cpu=True\)"):
        Accelerator()


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks()
def test_weights_of_one_bucket_are_not_taken_for_tied(tmp_path, stage):
    loop = Loop({"zero_stage": stage})
    expected = loop.accelerator.get_state_dict(loop.last)
    with deepcompile.gathered(loop.last):
        loop.accelerator.save(loop.last.state_dict(), tmp_path / "weights", safe_serialization=True)
    assert_same(load_file(tmp_path / "weights"), expected, tolerance=0)


def with_sgd(accelerator, model):
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))


@on_ranks()
def test_a_copy_under_mixed_precision_is_its_own_model():
    accelerator = accelerator_of({"zero_stage": 3}, mixed_precision="bf16")
    model, optimizer = with_sgd(accelerator, build(decoder))
    batch = padded_batch(0, 0)
    assert inspect.signature(model.forward) == inspect.signature(decoder().forward)
    with torch.compiler.set_stance("force_eager"):
        before, teacher = model(**batch).logits.detach(), copy.deepcopy(model)
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        assert teacher.dtype == torch.float32 and not torch.equal(model(**batch).logits, before)
        assert_same(teacher(**batch).logits, before, tolerance=0)
        plain = build(decoder)
        assert_same(accelerator.unwrap_model(teacher, keep_fp32_wrapper=False)(**batch).logits, plain(**batch).logits)
        plain.load_state_dict(accelerator.get_state_dict(model))
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        for each in (model, pickle.loads(pickle.dumps(copy.deepcopy(model)))):
            assert_same(each(**batch).logits, plain(**batch).logits)


class Centred(torch.nn.Module):
    """Its output depends on buffers that each forward changes, one of them large and through `.data`."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(WIDTH, WIDTH, bias=False), torch.nn.BatchNorm1d(WIDTH)
        self.register_buffer("queue", torch.zeros(4000, WIDTH))
        self.register_buffer("table", torch.ones(4000, WIDTH), persistent=False)

    def forward(self, x):
        y = self.norm(self.linear(x)) - self.queue[0] * self.table[0]
        if self.training:
            self.queue.data[0] += x.mean(0)
        return (y - x).square().mean()


@pytest.mark.parametrize(("stage", "broadcasts"), [(2, True), (3, False)])
@on_ranks()
def test_buffers_follow_ddp(stage, broadcasts):
    from accelerate import DistributedDataParallelKwargs

    results = []
    for zero in (None, {"zero_stage": stage}):
        handlers = [DistributedDataParallelKwargs(broadcast_buffers=broadcasts)]
        accelerator = accelerator_of(zero, kwargs_handlers=handlers)
        model, optimizer = with_sgd(accelerator, build(Centred))
        batches, losses = randn(0, accelerator.process_index, 7, 4, WIDTH).to(device()), []
        with torch.compiler.set_stance("force_eager"):
            for turn, batch in enumerate(batches[:6]):
                with accelerator.accumulate(model) if turn < 4 else contextlib.nullcontext():
                    losses.append(model(batch))
                    accelerator.backward(losses[-1])
                    if turn != 4:
                        optimizer.step()
                        optimizer.zero_grad()
            with torch.no_grad():
                if accelerator.is_main_process and stage < 3:
                    accelerator.unwrap_model(model).eval()(batches[6])
                results.append(torch.stack([*losses, model.eval()(batches[6])]))
    assert_same(results[1], results[0])


@on_ranks()
def test_buffers_that_are_constant_or_differ_in_shape_are_not_sent():
    accelerator, model = accelerator_of({}), build(Stack)
    model.register_buffer("mask", torch.ones(200, 200))
    model.register_buffer("cache", torch.ones(3), persistent=False)
    model, optimizer = with_sgd(accelerator, model)
    model.cache = model.cache.new_zeros(3 + accelerator.process_index)
    with torch.compiler.set_stance("force_eager"), mock.patch.object(Ranks, "broadcast") as broadcast:
        accelerator.backward(model(randn(0, 0, 4, WIDTH).to(device())))
        optimizer.step()
    broadcast.assert_not_called()


@pytest.mark.parametrize("others", ["train", "gather", "wait"])
@on_ranks()
def test_saving_state_on_one_rank_is_refused_at_once(tmp_path, others):
    loop = Loop({})
    calls = {
        "train": lambda: loop.train(range(2)),
        "gather": lambda: loop.accelerator.gather(torch.ones(1, device=device())),
        "wait": loop.accelerator.wait_for_everyone,
    }
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match=r"rank 0: save_state\(\)"):
        loop.accelerator.save_state(tmp_path) if loop.accelerator.is_main_process else calls[others]()


@on_ranks()
def test_one_rank_exports_whole_and_tied_weights(tmp_path):
    accelerator = accelerator_of({})
    model, _ = with_sgd(accelerator, build(tied))
    if accelerator.is_main_process:
        accelerator.save_model(model, tmp_path)
        expected = {key: value.detach() for key, value in build(tied).named_parameters()}
        assert_same(load_file(tmp_path / "model.safetensors"), expected, tolerance=0)
    accelerator.save_state(tmp_path / "state")
    accelerator.load_state(tmp_path / "state")


@on_ranks()
def test_weights_that_a_hook_loads_count(tmp_path):
    def load_halved(models, folder):
        weights = load_file(f"{folder}/model_1.safetensors")
        model = models.pop()
        getattr(model, "module", model).load_state_dict({key: value / 2 for key, value in weights.items()})

    results = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3})):
        with torch.compiler.set_stance("force_eager"):
            (loop := Loop(zero)).train(range(2))
            loop.accelerator.save_state(tmp_path / name)
            loop.accelerator.wait_for_everyone()
            resumed = Loop(zero)
            resumed.accelerator.register_load_state_pre_hook(load_halved)
            resumed.accelerator.load_state(tmp_path / name)
            results.append(resumed.train(range(2, 4)))
    assert_same(results[1], results[0])


@on_ranks()
def test_joining_uneven_inputs():
    loop = Loop({})
    with pytest.raises(ValueError, match=r"join_uneven_inputs.*even_batches"):
        loop.accelerator.join_uneven_inputs([loop.last], even_batches=False).__enter__()
    with loop.accelerator.join_uneven_inputs([loop.last]), torch.compiler.set_stance("force_eager"):
        loop.train(range(2))


@on_ranks()
def test_generate_batch_runs_on_whole_weights():
    def generate_batch(self, prompts):  # the real one needs a paged cache, and runs as many forwards in a thread
        with ThreadPoolExecutor(1) as thread:
            return [thread.submit(self, each).result().logits for each in prompts]

    plain = build(decoder)
    with mock.patch.object(type(plain), "generate_batch", generate_batch), torch.compiler.set_stance("force_eager"):
        accelerator = accelerator_of({"zero_stage": 3})
        model = accelerator.prepare(build(decoder))
        prompts = [padded_batch(0, 0)["input_ids"]] * (1 + 2 * accelerator.process_index)
        logits = model.generate_batch(prompts)
        torch.distributed.barrier()
        assert_same(logits[-1], plain(prompts[0]).logits)
