"""A job whose logits don't fit is told so, and each of the fused losses that it is told of works."""

import functools
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from budgets import by_blocks
from support import by_shapes_alone, check, on_ranks, start, train
from support.models import Model, tokens
from support.pretrained import decoder

VOCABULARY, LENGTH = 4096, 32
OPTIONS = {"compiler": None, "offload_optimizer": "auto", "memory_budget": "2MiB"}
OPTIONS |= {"offload_params": True, "offload_activations": "auto"}


def plain(llama, text):
    return llama(text, labels=text).loss


def torchs(llama, text):
    hidden, options = llama.model(text).last_hidden_state[:, :-1], torch.nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(hidden.flatten(0, 1), llama.lm_head.weight, text[:, 1:].flatten(), options=options)


def trls(llama, text):
    return llama(text, labels=text, fused_lm_head=True).loss


def ligers(llama, text):
    from liger_kernel.transformers.model.llama import lce_forward

    output = lce_forward(llama, text, labels=text)
    assert output.logits is None
    return output.loss


class Writer(Model):
    def __init__(self, loss):
        super().__init__()
        self.llama, self.loss = decoder(vocab_size=VOCABULARY, tie_word_embeddings=True), loss
        if loss is trls:
            from trl.trainer.utils import add_fused_lm_head

            add_fused_lm_head(self.llama)

    def batch(self, step, rank):
        return (tokens(step, rank, VOCABULARY, 2, LENGTH),)

    def forward(self, text):
        return self.loss(self.llama, text)


def check_within_the_budget(loss, **options):
    with by_shapes_alone():
        check(3, lambda run: train(by_blocks(run), 2), functools.partial(Writer, loss), **OPTIONS, **options)


@on_ranks(cpu=True)
def test_the_refusal_names_the_logits():
    run = by_blocks(start(3, functools.partial(Writer, plain), **OPTIONS))
    named = rf"largest activations .*float32\[(2, {LENGTH}|{2 * LENGTH}), {VOCABULARY}\] from .*\.py:\d+ \(1.00 MiB\)"
    with pytest.raises(RuntimeError, match=f"{named}.*a fused loss"):
        run.loss(0).backward()


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has none")
@on_ranks()
def test_torchs_linear_cross_entropy():
    check_within_the_budget(torchs, recompute="auto")


def test_trls_fused_head(ranks):
    pytest.importorskip("trl")
    ranks.run(check_within_the_budget, trls)


@pytest.mark.slow
def test_ligers_loss(ranks, request):
    """On a CPU its kernels need Triton's interpreter, and that needs new processes."""
    pytest.importorskip("liger_kernel")
    if request.config.getoption("--device") == "cuda" or os.environ.get("TRITON_INTERPRET"):
        ranks.run(check_within_the_budget, ligers)
    else:
        pytest.importorskip("triton", "3.7", reason="its interpreter fails with numpy 2.4")
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::test_ligers_loss"]
        result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
        assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout
