"""A graph pass that does math on reduced gradients: it clamps those of the matrices, behind wait_grad.

torchrun --standalone --nproc-per-node 2 examples/custom_pass.py
"""

import torch
import torch.distributed as dist
from torch import nn

import deepcompile

LIMIT = 0.01


def clamp_matrix_gradients(module: torch.fx.GraphModule, context) -> None:
    if context.kind != "reduced":
        return
    for wait in module.graph.find_nodes(op="call_function", target=torch.ops.dc.wait_grad.default):
        if wait.meta["parameter"].endswith("weight"):
            readers = list(wait.users)
            with module.graph.inserting_after(wait):
                clamped = module.graph.call_function(torch.clamp, (wait, -LIMIT, LIMIT))
            for reader in readers:
                reader.replace_input_with(wait, clamped)


device = deepcompile.init_distributed()
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
deepcompile.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), zero_stage=3)
deepcompile.experimental.register_pass(model, clamp_matrix_gradients)
model.compile(backend="deepcompile", options={"compiler": "eager"})

(model(torch.randn(8, 16, device=device)) - 1).square().mean().backward()
for name, grad in deepcompile.full_grads(model).items():
    if dist.get_rank() == 0:
        print(f"{name:9} largest gradient {grad.abs().max():.4f}")
dist.destroy_process_group()
