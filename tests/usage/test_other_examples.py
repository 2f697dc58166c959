import re
import sys

import pytest
import torch
from usage.commands import EXAMPLES, GLOO, run


def test_the_rewritten_graph_syncs_the_gradient_before_summing_it():
    output = run(sys.executable, EXAMPLES / "rewritten_graph.py")
    chain = [
        r"(?P<reduced>\w+) = dc\.reduce_grad\(",
        r"(?P<synced>\w+) = dc\.sync_grad\((?P=reduced)\)",
        r"(?P<flat>\w+) = aten\.(view|reshape)\((?P=synced),",
        r"= aten\.sum\S*\((?P=flat),",
    ]
    assert re.search(".*".join(chain), output, re.DOTALL), output


def save_a_tiny_model(folder):
    import tokenizers
    import transformers

    alphabet = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: index for index, token in enumerate(alphabet)}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], eos_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=260, n_embd=16, n_layer=2, n_head=2))
    model.save_pretrained(folder)
    return model


def test_fine_tuning_matches_eager_and_saves_a_model_that_loads(tmp_path):
    before = save_a_tiny_model(tmp_path)
    options = ["--steps", 5, "--lr", 0.01, "--max-length", 200, "--compiler", "eager", "--check"]
    output = run(GLOO, EXAMPLES / "finetune.py", "--model", tmp_path, "--output", tmp_path / "out", *options)
    assert "The loss curve matches one eager process's" in output
    after = type(before).from_pretrained(tmp_path / "out")
    change = (after.lm_head.weight - before.lm_head.weight).abs().max()
    assert torch.isclose(change, torch.tensor(5 * 0.01), rtol=0.2)  # AdamW moves by about lr a step


def test_sft_saves_a_trained_adapter_and_answers(tmp_path):
    pytest.importorskip("trl")
    from peft import PeftModel

    base = save_a_tiny_model(tmp_path)
    options = ["--model", tmp_path, "--output", tmp_path / "out", "--steps", 2, "--compiler", "eager"]
    assert "do?\nA: " in run(GLOO, EXAMPLES / "sft_lora.py", *options)
    tuned = PeftModel.from_pretrained(base, tmp_path / "out")
    assert [bool(param.any()) for name, param in tuned.named_parameters() if "lora_B" in name] == [True] * 8


def test_the_custom_pass_clamps_only_the_matrices():
    largest = dict(re.findall(r"(\S+) +largest gradient (\S+)", run(GLOO, EXAMPLES / "custom_pass.py")))
    assert largest["0.weight"] == largest["2.weight"] == "0.0100" and float(largest["2.bias"]) > 0.1
