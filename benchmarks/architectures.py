"""Trains tiny models of many architectures of transformers at stage 3, and compares each with Trainer's own DDP.

    torchrun --standalone --nproc-per-node 2 benchmarks/architectures.py [NAME ...]

It prints a Markdown table. Results go to a file as they come, and another run does only what that lacks.
"""

import argparse
import json
import os
import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

import deepcompile
from deepcompile.integrations.transformers import with_zero

STEPS, BATCH, LENGTH, VOCABULARY, PIXELS = 3, 2, 8, 64, 32
TOLERANCE = 1e-3  # of a tensor's largest change in training

# Each goes to the configs that have such a field.
SMALL: dict[str, Any] = {
    name: value
    for value, names in [
        (32, "hidden_size d_model n_embd dim embedding_size hidden_size_per_layer_input pooler_hidden_size"),
        (48, "intermediate_size ffn_dim d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp"),
        (16, "head_dim d_kv moe_intermediate_size shared_expert_intermediate_size projection_dim patch_size"),
        (2, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers"),
        (2, "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads"),
        (2, "num_key_value_heads num_experts_per_tok eos_token_id"),
        (4, "num_experts num_local_experts n_routed_experts sliding_window"),
        (1, "bos_token_id decoder_start_token_id n_group topk_group"),
        (0, "pad_token_id"),
        (VOCABULARY, "vocab_size max_position_embeddings n_positions original_max_position_embeddings"),
        (PIXELS, "image_size"),
        (True, "output_router_logits"),
    ]
    for name in names.split()
}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
TOWERS = {"text_config": {}, "vision_config": {}}
CONVOLUTIONS = {"conv_dim": [16, 16], "conv_stride": [4, 2], "conv_kernel": [8, 3], "num_conv_pos_embeddings": 16}

# By the Auto class and the kind of batch: each model type, with what its config needs beyond SMALL.
ARCHITECTURES: dict[tuple[str, str], dict[str, dict[str, Any]]] = {
    ("AutoModelForCausalLM", "text"): {
        **{name: {} for name in ("llama", "mistral", "qwen2", "qwen3", "phi", "phi3", "olmo2", "granite", "cohere")},
        **{name: {} for name in ("gpt2", "gpt_neox", "bloom", "falcon", "starcoder2")},
        **{name: {} for name in ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe")},
        "opt": {"word_embed_proj_dim": 32},
        "gptj": {"rotary_dim": 8},
        "gemma2": ALTERNATING,
        "gemma3_text": ALTERNATING,
        "gpt_oss": ALTERNATING,
        "deepseek_v3": LATENT | {"first_k_dense_replace": 1, "num_hidden_layers": 3},
        "qwen3_next": LINEAR | {"num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]},
        "mamba": {"state_size": 4, "intermediate_size": 64},
        "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "num_hidden_layers": 4},
    },
    ("AutoModelForMaskedLM", "text"): {
        **{name: {} for name in ("bert", "roberta", "distilbert", "albert", "electra", "deberta-v2", "mpnet")},
        "modernbert": {"num_hidden_layers": 3, "cls_token_id": 1, "sep_token_id": 2, "sliding_window": None},
    },
    ("AutoModelForSeq2SeqLM", "text"): {
        "t5": {"decoder_start_token_id": 0, "num_layers": 3, "num_decoder_layers": 3},
        "bart": {},
    },
    ("AutoModelForImageClassification", "image"): {
        "vit": {},
        "dinov2": {},
        "swin": {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2, "patch_size": 4},
        "convnext": {"hidden_sizes": [8, 16], "depths": [2, 2], "num_stages": 2, "patch_size": 4},
        "resnet": {"hidden_sizes": [16, 32], "depths": [3, 1], "embedding_size": 8},
    },
    ("AutoModel", "pairs"): {"clip": TOWERS, "siglip": TOWERS},
    ("AutoModelForImageTextToText", "captions"): {
        "llava": TOWERS | {"image_token_index": 3, "image_seq_length": 4, "vision_feature_layer": -1}
    },
    ("AutoModelForSpeechSeq2Seq", "spectrum"): {"whisper": {"num_mel_bins": 8, "max_source_positions": 8}},
    ("AutoModelForCTC", "wave"): {"wav2vec2": CONVOLUTIONS | {"mask_time_prob": 0.0}},
}


def small_config(model_type: str, changes: dict[str, Any]) -> Any:
    """Without dropout, whose masks the comparison should not depend on."""
    default = transformers.AutoConfig.for_model(model_type)
    fields = default.to_dict()
    values = {name: value for name, value in SMALL.items() if name in fields}
    values |= {name: 0.0 for name, value in fields.items() if "drop" in name and isinstance(value, float)}
    values |= changes
    for name in changes.keys() & TOWERS.keys():
        values[name] = small_config(getattr(default, name).model_type, changes[name]).to_dict()
    return transformers.AutoConfig.for_model(model_type, **{k: v for k, v in values.items() if v is not None})


def build(auto_class: str, model_type: str, changes: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    return getattr(transformers, auto_class).from_config(small_config(model_type, changes))


def sample(kind: str, number: int) -> dict[str, Tensor]:
    """Texts are padded to one length."""
    torch.manual_seed(number)
    mask = torch.arange(LENGTH) < LENGTH - 1 - number % 3
    tokens, pixels = torch.randint(4, VOCABULARY, (LENGTH,)) * mask, torch.randn(3, PIXELS, PIXELS)
    text, labels = {"input_ids": tokens, "attention_mask": mask.long()}, {"labels": tokens.masked_fill(~mask, -100)}
    with_image = tokens.masked_fill(torch.arange(LENGTH) < 4, 3)
    return {
        "text": text | labels,
        "image": {"pixel_values": pixels, "labels": torch.tensor(number % 2)},
        "pairs": text | {"pixel_values": pixels},
        "captions": text | labels | {"pixel_values": pixels, "input_ids": with_image},
        "spectrum": labels | {"input_features": torch.randn(8, 16)},
        "wave": labels | {"input_values": torch.randn(256)},
    }[kind]


def train(trainer_class: type, model: Any, kind: str, folder: Path) -> dict[str, Tensor]:
    """Returns the weights that the trainer saves."""
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        optim="sgd",
        learning_rate=0.1,
        gradient_checkpointing=model.supports_gradient_checkpointing,
        ddp_find_unused_parameters=True,
        torch_compile_backend=None if trainer_class is transformers.Trainer else "aot_eager",
        save_strategy="no",
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )

    def collate(rows: list[dict[str, Tensor]]) -> dict[str, Any]:
        return torch.utils.data.default_collate(rows) | ({"return_loss": True} if kind == "pairs" else {})

    rows = [sample(kind, number) for number in range(STEPS * BATCH * dist.get_world_size())]
    trainer = trainer_class(model=model, args=arguments, train_dataset=rows, data_collator=collate)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model()
    dist.barrier()
    return load_file(folder / "model.safetensors")


def compare(auto_class: str, kind: str, model_type: str, changes: dict[str, Any], folder: Path) -> dict[str, Any]:
    start, plain, model = (build(auto_class, model_type, changes) for _ in range(3))
    if dist.get_rank() == 0:
        start.save_pretrained(folder / "start")
    expected = train(transformers.Trainer, plain, kind, folder / "ddp")
    torch.compiler.reset()
    actual = train(with_zero(transformers.Trainer, zero_stage=3), model, kind, folder / "zero")
    before = load_file(folder / "start" / "model.safetensors")
    moves = {key: (value - before[key]).abs().max().item() for key, value in expected.items()}
    floor = max(moves.values()) / 100  # a gradient that is zero on paper is rounding noise
    errors = [(actual[key] - value).abs().max() / max(moves[key], floor) for key, value in expected.items()]

    sections = dict(deepcompile.explain(model).sections)
    eager = set(sections["Eager path"].splitlines()[1:])
    tables = {id(each.weight) for each in plain.modules() if isinstance(each, nn.Embedding)}  # left eager for speed
    pairs = zip(plain.named_parameters(), start.parameters(), strict=True)
    trained = [name for (name, param), first in pairs if id(param) not in tables and not param.equal(first)]
    return {
        "error": torch.stack(errors).max().item(),
        "compiled": sum(name not in eager for name in trained),
        "trained": len(trained),
        "eager": [name for name in trained if name in eager],
        "causes": sections.get("Eager blocks", "").splitlines(),
    }


def table(results: dict[str, dict[str, Any]]) -> str:
    lines = ["| architecture | matches | error | compiled |", "| --- | --- | --- | --- |"]
    for name, result in results.items():
        if "failure" in result:
            lines.append(f"| {name} | no: {result['failure']} | | |")
            continue
        matches = "yes" if result["error"] <= TOLERANCE else "no"
        lines.append(f"| {name} | {matches} | {result['error']:.0e} | {result['compiled']} of {result['trained']} |")
    return "\n".join(lines)


def main() -> None:
    cases = {name: (*key, name, changes) for key, models in ARCHITECTURES.items() for name, changes in models.items()}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="model types to run again")
    parser.add_argument("--results", type=Path, default=Path("architectures.json"), help="default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.names) - cases.keys():
        parser.error(f"{', '.join(unknown)} is none of {', '.join(cases)}")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    deepcompile.init_distributed()
    transformers.logging.disable_progress_bar()
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])

        def note(name: str, result: dict[str, Any]) -> None:
            results[name] = result
            if dist.get_rank() == 0:
                options.results.write_text(json.dumps(results, indent=1))

        for name in options.names or [name for name in cases if name not in results]:
            note(name, {"failure": "the run ended here"})  # so that the next one goes on after a crash
            try:
                note(name, compare(*cases[name], Path(folder[0], name)))
            except Exception as error:
                traceback.print_exc()
                note(name, {"failure": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"})
            dist.barrier()
    if dist.get_rank() == 0:
        print(table({name: results[name] for name in cases if name in results}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
