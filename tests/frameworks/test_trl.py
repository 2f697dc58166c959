"""TRL's trainers, with ZeRO and with their own DDP."""

import pytest
import torch
from support import assert_same, build, on_ranks
from support.models import tokens
from support.pretrained import VOCABULARY, decoder, with_lora
from trainers import assert_same_run, matches_ddp_through_a_resume, trainer_of

import deepcompile

WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(VOCABULARY - 3))]
ONE_LENGTH = {"pad_to_multiple_of": 16}  # spares each trainer a second, slower compilation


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
        keywords = data("prompt", "completion")
        return trainer_of(trl.SFTTrainer, build(with_lora), folder, zero, trl.SFTConfig, keywords, **ONE_LENGTH)

    resumed = matches_ddp_through_a_resume(make, tmp_path, {"zero_stage": 3})
    opened = PeftModel.from_pretrained(build(decoder), tmp_path / "resumed")
    assert_same(opened.state_dict(), deepcompile.full_state_dict(resumed.model), tolerance=0)


@on_ranks()
def test_dpo_shards_its_reference_model(tmp_path):
    trl = pytest.importorskip("trl")

    def make(folder, zero):
        keywords = data("prompt", "chosen", "rejected") | {"ref_model": build(decoder, seed=1)}
        return trainer_of(trl.DPOTrainer, build(decoder), folder, zero, trl.DPOConfig, keywords, **ONE_LENGTH)

    resumed = matches_ddp_through_a_resume(make, tmp_path, {"zero_stage": 3})
    assert dict(deepcompile.explain(resumed.ref_model).sections)["Setup"].startswith("stage 3")


@on_ranks()
def test_a_reference_model_follows_the_policy_under_bf16(tmp_path):
    trl = pytest.importorskip("trl")

    moves = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3})):
        keywords = data("prompt", "chosen", "rejected") | {"ref_model": build(decoder)}
        changes = {"bf16": True, "sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.002}
        run = trainer_of(trl.DPOTrainer, build(decoder), tmp_path / name, zero, trl.DPOConfig, keywords, **changes)
        with torch.compiler.set_stance("force_eager"):
            run.train()
        after = deepcompile.full_state_dict(run.ref_model)["lm_head.weight"]
        moves.append(after - build(decoder).lm_head.weight.detach().cpu())
    assert (moves[1] - moves[0]).norm() < 4 * torch.finfo(torch.bfloat16).eps * moves[0].norm()


@on_ranks()
def test_sft_under_a_budget_where_one_ranks_text_is_longer(tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    texts = Dataset.from_dict({"text": ["w1 w2 w3 " * (40 if row == 10 else 1) for row in range(16)]})
    runs = []
    for name, zero in (("ddp", None), ("zero", {"zero_stage": 3, "memory_budget": "2GiB", "recompute": "auto"})):
        keywords = data("text") | {"train_dataset": texts}
        changes = {"gradient_accumulation_steps": 1, "gradient_checkpointing": False, "save_strategy": "no"}
        runs.append(
            trainer_of(trl.SFTTrainer, build(decoder), tmp_path / name, zero, trl.SFTConfig, keywords, **changes)
        )
        runs[-1].train()
    assert_same_run(runs[1], runs[0])
