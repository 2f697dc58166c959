"""Tiny `transformers` models, two blocks deep, and batches for them."""

import torch

from support.models import tokens
from support.pool import device

VOCABULARY = 23
COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def decoder(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(num_key_value_heads=1, **SIZES | COMMON | changes))


def tied():
    return decoder(tie_word_embeddings=True)


def encoder():
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(max_position_embeddings=32, **SIZES, **COMMON, **NO_DROPOUT))


def translator():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    return T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes, **COMMON))


def experts():
    from transformers import MixtralConfig, MixtralForCausalLM

    routing = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    return MixtralForCausalLM(MixtralConfig(num_key_value_heads=1, **routing, **SIZES, **COMMON))


def with_lora(model=None, **options):
    from peft import LoraConfig, get_peft_model

    options = {"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    return get_peft_model(decoder() if model is None else model, LoraConfig(**options))


def padded_batch(step, rank):
    length = 5 + step + 2 * rank
    mask = torch.arange(length) < torch.tensor([[length], [length - 2]])
    text = (3 + tokens(step, rank, VOCABULARY - 3, 2, length)) * mask
    batch = {"input_ids": text, "attention_mask": mask.long(), "labels": text.masked_fill(~mask, -100)}
    return {name: value.to(device()) for name, value in batch.items()}
