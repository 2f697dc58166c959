"""Train a Llama-style model on the bytes of a text, then let it write.

torchrun --nproc-per-node 2 examples/train.py --zero-stage 3 --checkpoint build/checkpoint
"""

import argparse
import math
import resource
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from llama import Llama, Shape
from torch import Tensor

import deepcompile

HEAD_WIDTH = 32


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a text file; by default Python's language reference, which ships with it")
    add("--steps", type=positive, default=300)
    add("--batch", type=positive, default=8, help="sequences per rank and micro-batch")
    add("--micro-batches", type=positive, default=1)
    add("--lr", type=float, default=3e-3)
    add("--context", type=positive, default=128)
    add("--width", type=positive, default=128, help=f"a multiple of {HEAD_WIDTH}")
    add("--layers", type=positive, default=2)
    add("--zero-stage", type=int, choices=range(4), default=2)
    add("--dtype", choices=["float32", "bfloat16"], help="by default bfloat16 on GPUs and float32 on CPUs")
    add("--memory-budget", help='such as "60GiB" or "auto"')
    add("--offload-optimizer", nargs="?", choices=["auto"], const=True, default=False)
    add("--compiler", choices=["inductor", "eager"], default="inductor", help="eager starts sooner")
    add("--checkpoint", type=Path, help="a folder to save to, and to resume from if it holds a checkpoint")
    add("--save-every", type=positive, default=100)
    add("--log-every", type=positive, default=20)
    add("--prompt", default="The ", help="how the generated sample starts")
    args = parser.parse_args()
    if args.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    if not args.prompt:
        parser.error("--prompt needs at least one character")
    try:
        args.text = args.data.read_bytes() if args.data else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"can't read --data: {error}")
    if len(args.text) <= args.context:
        parser.error(f"the text has {len(args.text)} bytes; give a longer one, or a shorter --context")
    return args


def draw_batch(text: Tensor, step: int, args: argparse.Namespace) -> Tensor:
    """This rank's sequences, by micro-batch. The step alone decides them, so resuming needs no state."""
    size = (dist.get_world_size(), args.micro_batches, args.batch, 1)
    starts = torch.randint(len(text) - args.context, size, generator=torch.Generator().manual_seed(step))
    return text[starts[dist.get_rank()] + torch.arange(args.context + 1)].long()


def warm_up_then_cosine(step: int, steps: int) -> float:
    return min(1.0, 20 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def peak_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


@torch.no_grad()
def generate(model: Llama, prompt: str, device: torch.device) -> str:
    tokens = torch.tensor([list(prompt.encode())], device=device)
    for _ in range(300):
        logits = model(tokens[:, -model.shape.context :])[:, -1]
        tokens = torch.cat([tokens, (logits / 0.6).softmax(-1).multinomial(1)], dim=1)
    sample = bytes(tokens[0].tolist()).decode(errors="replace")
    return "".join(character for character in sample if character.isprintable() or character == "\n")


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def main() -> None:
    args = parse_arguments()
    device = deepcompile.init_distributed()
    world_size = dist.get_world_size()
    dtype = args.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    text = torch.frombuffer(bytearray(args.text), dtype=torch.uint8)

    torch.manual_seed(0)
    shape = Shape(args.width, args.layers, args.width // HEAD_WIDTH, 3 * args.width, 256, args.context)
    model = Llama(shape).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: warm_up_then_cosine(at, args.steps))
    model, optimizer = deepcompile.prepare(
        model,
        optimizer,
        zero_stage=args.zero_stage,
        param_dtype=getattr(torch, dtype),
        memory_budget=args.memory_budget,
        offload_optimizer=args.offload_optimizer,
    )
    compiled = torch.compile(model, backend="deepcompile", options={"compiler": args.compiler})
    say(
        f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters, {len(text):,} bytes of "
        f"text, world size {world_size} on {device.type}, stage {args.zero_stage}, {dtype}"
    )

    done = 0
    if args.checkpoint and (args.checkpoint / "deepcompile.json").exists():
        extra = deepcompile.load(args.checkpoint, model, optimizer)
        scheduler.load_state_dict(extra["scheduler"])
        done = extra["step"]
        say(f"resumed after step {done}")

    say("the first step compiles, so it takes a while")
    logged_step, logged_at = done, time.perf_counter()
    for step in range(done + 1, args.steps + 1):
        mean_loss = torch.zeros((), device=device)
        for tokens in draw_batch(text, step, args).to(device):
            loss = compiled(tokens[:, :-1], tokens[:, 1:]) / args.micro_batches
            loss.backward()
            mean_loss += loss.detach() / world_size
        deepcompile.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

        if step % args.log_every == 0 or step in (done + 1, args.steps):
            dist.all_reduce(mean_loss)
            progress = f"step {step:4}/{args.steps}  loss {mean_loss.item():.4f}"
            count = (step - logged_step) * world_size * args.micro_batches * args.batch * args.context
            rate = count / (time.perf_counter() - logged_at)
            say(f"{progress}  {rate:9,.0f} tokens/s  peak {peak_mib(device):,.0f} MiB")
            logged_step, logged_at = step, time.perf_counter()
        if args.checkpoint and (step % args.save_every == 0 or step == args.steps):
            extra = {"step": step, "scheduler": scheduler.state_dict()}
            deepcompile.save(args.checkpoint, model, optimizer, extra)
            say(f"saved step {step} to {args.checkpoint}")

    with deepcompile.gathered(model):
        if dist.get_rank() == 0:
            say(f"\nsample:\n{generate(model, args.prompt, device)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
