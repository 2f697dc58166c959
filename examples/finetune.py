"""Fine-tune an unmodified Hugging Face model. Needs `pip install transformers`.

torchrun --nproc-per-node 2 examples/finetune.py --check
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepcompile

TOLERANCE = 1e-4  # relative, on each step's loss


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    add("--data", type=Path, help="a text file; by default Python's language reference, which ships with it")
    add("--steps", type=int, default=20)
    add("--batch", type=int, default=2, help="paragraphs per rank")
    add("--max-length", type=int, default=64, help="tokens kept of each paragraph")
    add("--lr", type=float, default=5e-5)
    add("--zero-stage", type=int, choices=range(4), default=2)
    add("--compiler", choices=["inductor", "eager"], default="inductor", help="eager starts sooner")
    add("--check", action="store_true", help="then train in one eager process, and compare the loss curves")
    add("--output", type=Path, help="a folder for the result, which from_pretrained reads")
    args = parser.parse_args()
    try:
        text = args.data.read_text(errors="replace") if args.data else "\n".join(topics.values())
    except OSError as error:
        parser.error(f"can't read --data: {error}")
    args.paragraphs = [" ".join(words) for part in text.split("\n\n") if len(words := part.split()) >= 8]
    if not args.paragraphs:
        parser.error("--data has no paragraph of eight words or more")
    return args


def load(args: argparse.Namespace, device: torch.device) -> tuple[Any, torch.optim.AdamW]:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    model.train(not args.check)  # two runs can be compared only without dropout
    return model, torch.optim.AdamW(model.parameters(), lr=args.lr)


def batches(tokenizer: Any, rank: int, args: argparse.Namespace, device: torch.device) -> Iterator[dict]:
    """Each is padded to its longest paragraph, so lengths differ by rank and by step."""
    generator = torch.Generator().manual_seed(rank)
    for _ in range(args.steps):
        chosen = torch.randint(len(args.paragraphs), (args.batch,), generator=generator)
        texts = [args.paragraphs[index] for index in chosen]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=args.max_length, return_tensors="pt")
        tokens, mask = batch["input_ids"].to(device), batch["attention_mask"].to(device)
        labels = tokens.masked_fill(mask == 0, -100)
        yield {"input_ids": tokens, "attention_mask": mask, "labels": labels, "use_cache": False}


def train(tokenizer: Any, args: argparse.Namespace, device: torch.device) -> list[float]:
    model, optimizer = deepcompile.prepare(*load(args, device), zero_stage=args.zero_stage)
    model.compile(backend="deepcompile", dynamic=True, options={"compiler": args.compiler})
    curve = []
    for step, batch in enumerate(batches(tokenizer, dist.get_rank(), args, device), start=1):
        loss = model(**batch).loss
        loss.backward()
        deepcompile.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()

        mean_loss = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean_loss)
        curve.append(mean_loss.item())
        if dist.get_rank() == 0:
            print(f"step {step:3}/{args.steps}  loss {curve[-1]:.5f}", flush=True)

    if args.output:
        weights = deepcompile.full_state_dict(model, rank0_only=True)
        if dist.get_rank() == 0:
            model.save_pretrained(args.output, state_dict=weights)
            tokenizer.save_pretrained(args.output)
    return curve


def train_eagerly(tokenizer: Any, world_size: int, args: argparse.Namespace, device: torch.device) -> list[float]:
    """The same training in plain PyTorch: one process that averages the ranks' losses."""
    model, optimizer = load(args, device)
    curve = []
    for step in zip(*(batches(tokenizer, rank, args, device) for rank in range(world_size)), strict=True):
        loss = torch.stack([model(**batch).loss for batch in step]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return curve


def main() -> None:
    args = parse_arguments()
    device = deepcompile.init_distributed()
    rank, world_size = dist.get_rank(), dist.get_world_size()
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    curve = train(tokenizer, args, device)
    dist.destroy_process_group()

    if args.check and rank == 0:
        expected = torch.tensor(train_eagerly(tokenizer, world_size, args, device), dtype=torch.float64)
        worst = (torch.tensor(curve, dtype=torch.float64) / expected - 1).abs().max()
        if not worst <= TOLERANCE:
            sys.exit(f"The loss curve differs from one eager process's by {worst:.1e}: {expected.tolist()}")
        print(f"The loss curve matches one eager process's: the worst relative difference is {worst:.1e}.")


if __name__ == "__main__":
    main()
