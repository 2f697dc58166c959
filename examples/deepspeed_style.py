"""An ordinary DeepSpeed training script, in which only the import has changed.

cd examples && torchrun --standalone --nproc-per-node 2 deepspeed_style.py --deepspeed_config ds_config.json
"""

import argparse
import itertools

import torch
import torch.nn.functional as F
from torch import nn

import deepcompile as deepspeed

VOCABULARY, WIDTH, LENGTH = 50, 64, 16


class TinyLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        h = self.embedding(tokens[:, :-1])
        q, k, v = self.qkv(self.norm(h)).unsqueeze(1).chunk(3, dim=-1)
        h = h + F.scaled_dot_product_attention(q, k, v, is_causal=True).squeeze(1)
        logits = self.head(h + self.mlp(h))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


class Counting(torch.utils.data.Dataset):
    """Sequences that count upwards in steps of one, two or three."""

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        return (index + (1 + index % 3) * torch.arange(LENGTH + 1)) % VOCABULARY


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--checkpoints", metavar="FOLDER", help="resume from here, and save here at the end")
    parser.add_argument("--no-compile", action="store_true")
    args = deepspeed.add_config_arguments(parser).parse_args()

    deepspeed.init_distributed()
    torch.manual_seed(0)
    model = TinyLanguageModel()
    engine, _, loader, _ = deepspeed.initialize(
        args=args, model=model, model_parameters=model.parameters(), training_data=Counting()
    )
    if not args.no_compile:
        engine.compile()
    if args.checkpoints:
        engine.load_checkpoint(args.checkpoints)

    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    per_step = engine.gradient_accumulation_steps()
    for tokens in itertools.islice(batches, engine.global_steps * per_step, args.steps * per_step):
        loss = engine(tokens.to(engine.device))
        engine.backward(loss)
        engine.step()
        if engine.was_step_applied() and engine.global_rank == 0:
            print(f"step {engine.global_steps} loss {loss.item():.7f} lr {engine.get_lr()[0]:.7f}", flush=True)

    if args.checkpoints:
        engine.save_checkpoint(args.checkpoints)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
