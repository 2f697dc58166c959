"""Trains on sequences that are each split between two ranks, with torch's ring attention. That needs GPUs.

torchrun --standalone --nproc-per-node 4 examples/context_parallel.py
"""

import torch
import torch.distributed as dist
from llama import Llama, Shape
from torch.distributed.tensor.experimental import context_parallel

import deepcompile

RANKS_PER_SEQUENCE = 2


def batch(shape: Shape, step: int, number: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens and targets that count upwards. The ranks of one sequence ask for the same `number`."""
    first = torch.randint(shape.vocabulary, (1, 1), generator=torch.Generator().manual_seed(1000 * step + number))
    text = (first + torch.arange(shape.context + 1)) % shape.vocabulary
    return text[:, :-1].clone(), text[:, 1:].clone()


def train(model: Llama, optimizer: torch.optim.Optimizer, steps: int, **compile_options: object) -> None:
    device, ranks = model.rotary.device, dist.get_world_size()
    sizes = ranks // RANKS_PER_SEQUENCE, RANKS_PER_SEQUENCE
    mesh = dist.init_device_mesh(device.type, sizes, mesh_dim_names=("data", "context"))
    # Every rank has tokens of its own, so to ZeRO all of them are data-parallel.
    deepcompile.prepare(model, optimizer, zero_stage=3, mesh=dist.init_device_mesh(device.type, (ranks,)))
    deepcompile.compile_blocks(model, **compile_options)
    for step in range(steps):
        tokens, targets = (each.to(device) for each in batch(model.shape, step, mesh.get_local_rank("data")))
        with context_parallel(mesh["context"], buffers=[tokens, targets, model.rotary], buffer_seq_dims=[1, 1, 1]):
            loss = model(tokens, targets)  # the mean over this rank's tokens, of which all ranks have as many
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    shape = Shape(width=512, layers=4, heads=8, feed_forward=1408, vocabulary=256, context=16384)
    model = Llama(shape).to(deepcompile.init_distributed())
    train(model, torch.optim.AdamW(model.parameters(), lr=1e-3), steps=20)
    dist.destroy_process_group()
