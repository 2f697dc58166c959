"""Trains with backend="deepcompile" and no import of the package, beside an eager copy."""

import copy
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
eager = copy.deepcopy(model)
optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, eager)]

assert "deepcompile" not in sys.modules
compiled = torch.compile(model, backend="deepcompile", options={"compiler": "eager"})
for batches in torch.randn(3, dist.get_world_size(), 4, 8):
    compiled(batches[dist.get_rank()]).square().mean().backward()
    eager(batches).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()

torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-5, atol=1e-6)
print(f"trained with {sys.modules['deepcompile'].__file__}\n", end="")
dist.destroy_process_group()
