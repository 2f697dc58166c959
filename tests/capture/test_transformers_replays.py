"""Models of transformers replay, in a loop and in Trainer, with the attention that a plain run has."""

from unittest import mock

import pytest
import torch
from captured import adam_or_sgd, reasons, replays
from frameworks.trainers import assert_same_run, texts, trainer_of
from support import assert_same, build, device, on_ranks
from support.models import tokens
from support.pretrained import VOCABULARY, decoder, encoder, with_lora
from support.tape import Tape, replaying
from torch.utils._python_dispatch import _get_current_dispatch_mode

import deepcompile


def as_if_on_a_gpu():
    """transformers asks whether a CUDA graph is being recorded."""
    from transformers.utils import import_utils

    def is_recording(is_capturing=import_utils.is_cuda_stream_capturing):
        return is_capturing() or isinstance(_get_current_dispatch_mode(), Tape)

    return mock.patch.object(import_utils, "is_cuda_stream_capturing", is_recording)


@pytest.mark.parametrize(
    ("make", "checkpointing"),
    [pytest.param(decoder, True, marks=pytest.mark.gpu), (encoder, False), (with_lora, False)],
)
@on_ranks(world=1)
def test_blocks_get_no_mask_that_a_plain_run_would_not_give_them(make, checkpointing):
    """With another mask they would need another graph, which a recording refuses."""

    def train(capture):
        model = build(make).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        _, optimizer = deepcompile.prepare(model, adam_or_sgd(model), zero_stage=3)
        deepcompile.compile_blocks(model, options={"compiler": "eager"})

        @capture
        def step(text):
            model(input_ids=text, labels=text).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        for number in range(8):
            step(tokens(number, 0, VOCABULARY, 2, 6).to(device()))
        return model

    with replaying(), as_if_on_a_gpu():
        plain, captured = train(lambda function: function), train(deepcompile.capture)
    assert replays(captured) >= 4, reasons(captured)
    assert_same(deepcompile.full_state_dict(captured), deepcompile.full_state_dict(plain), tolerance=1e-6)


@pytest.mark.parametrize("change", ["config", "scaling"])
@on_ranks(world=1)
def test_data_that_only_the_libraries_read(change):
    def train(capture):
        model = build(lambda: with_lora(target_modules=["q_proj"], init_lora_weights=False)).train()
        _, optimizer = deepcompile.prepare(model, adam_or_sgd(model), zero_stage=0)
        backward = capture(lambda text: model(input_ids=text).logits.square().mean().backward())
        for number in range(9):
            if number == 5 and change == "config":
                model.config.num_hidden_layers = 1
            if number == 5 and change == "scaling":
                model.base_model.model.model.layers[0].self_attn.q_proj.scaling["default"] *= 8
            backward(tokens(number, 0, VOCABULARY, 2, 6).to(device()))
            optimizer.step()
            optimizer.zero_grad()
        return model

    with replaying(), as_if_on_a_gpu():
        plain, captured = train(lambda function: function), train(deepcompile.capture)
    assert replays(captured) >= 3, reasons(captured)
    assert_same(deepcompile.full_state_dict(captured), deepcompile.full_state_dict(plain), tolerance=1e-6)


@pytest.mark.parametrize(("stage", "padded"), [(2, False), (3, True)])
@on_ranks()
def test_trainer(tmp_path, stage, padded):
    from transformers import Trainer

    rows = texts(44)
    if not padded:
        rows = [row | {"attention_mask": torch.ones(8, dtype=torch.long)} for row in rows]

    def train(capture):
        options = {"max_steps": 10, "save_steps": 5, "eval_strategy": "steps", "eval_steps": 4}
        zero, folder = {"zero_stage": stage, "capture": capture}, tmp_path / str(capture)
        trainer = trainer_of(Trainer, build(decoder), folder, zero, keywords={"train_dataset": rows}, **options)
        if device().type == "cpu":  # where moving a tensor to "cpu:0" would copy it each time
            trainer._prepare_input = lambda data: data
        trainer.train()
        return trainer

    with replaying(), as_if_on_a_gpu():
        plain, captured = train(False), train(True)
    assert replays(captured.model) >= 7, reasons(captured.model)  # the first save edits the config: new graphs
    assert_same_run(captured, plain, 1e-6)


@on_ranks(world=1)
def test_a_loss_that_depends_on_the_step_runs_plainly(tmp_path):
    from transformers import Trainer

    class Annealing(Trainer):
        def weight(self):
            return 1 / (1 + self.state.global_step)

        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * self.weight()

    def train(capture):
        options = {"max_steps": 8, "save_steps": 100}
        trainer = trainer_of(Annealing, build(decoder), tmp_path / str(capture), {"capture": capture}, **options)
        trainer.train()
        return trainer

    with replaying(), as_if_on_a_gpu():
        plain, captured = train(False), train(True)
    assert ".state.global_step" in reasons(captured.model), reasons(captured.model)
    assert_same_run(captured, plain, 1e-6)
