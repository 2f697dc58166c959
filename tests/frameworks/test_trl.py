"""TRL's trainers, with ZeRO and with their own DDP."""

import pytest
from support import assert_same, build, on_ranks
from support.models import tokens
from support.pretrained import VOCABULARY, decoder, with_lora
from trainers import matches_ddp_through_a_resume, trainer_of

import deepcompile

WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(VOCABULARY - 3))]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def data(*columns):
    from datasets import Dataset

    def sentence(row, column):
        return "".join(f"w{word} " for word in tokens(row, column, VOCABULARY - 3, 2 + (row + column) % 4).tolist())

    rows = Dataset.from_dict({name: [sentence(row, n) for row in range(24)] for n, name in enumerate(columns)})
    return {"train_dataset": rows, "eval_dataset": None, "processing_class": tokenizer()}


@on_ranks()
def test_sft_with_lora(tmp_path):
    trl = pytest.importorskip("trl")
    from peft import PeftModel

    def make(folder, zero):
        return trainer_of(trl.SFTTrainer, build(with_lora), folder, zero, trl.SFTConfig, data("prompt", "completion"))

    resumed = matches_ddp_through_a_resume(make, tmp_path, {"zero_stage": 3})
    opened = PeftModel.from_pretrained(build(decoder), tmp_path / "resumed")
    assert_same(opened.state_dict(), deepcompile.full_state_dict(resumed.model), tolerance=0)


@on_ranks()
def test_dpo_shards_its_reference_model(tmp_path):
    trl = pytest.importorskip("trl")

    def make(folder, zero):
        keywords = data("prompt", "chosen", "rejected") | {"ref_model": build(decoder, seed=1)}
        return trainer_of(trl.DPOTrainer, build(decoder), folder, zero, trl.DPOConfig, keywords)

    resumed = matches_ddp_through_a_resume(make, tmp_path, {"zero_stage": 3})
    assert dict(deepcompile.explain(resumed.ref_model).sections)["Setup"].startswith("stage 3")
