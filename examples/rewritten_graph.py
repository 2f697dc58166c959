"""Print the rewritten graph of a model in which a parameter's gradient feeds further math.

The gradient of `pos` is also that of the linear layer's output, so the bias's `sum` has to read this rank's
own gradient, not the average: look for reduce_grad -> sync_grad -> view -> sum.
"""

import torch
import torch.distributed as dist
from torch import nn

import deepcompile


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(16, 32)
        self.pos = nn.Parameter(torch.zeros(4, 8, 32))
        self.out = nn.Linear(32, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(torch.tanh(self.linear(x) + self.pos))


device = deepcompile.init_distributed()
model = Model().to(device)
model, optimizer = deepcompile.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
model = torch.compile(model, backend="deepcompile")
model(torch.randn(4, 8, 16, device=device)).square().mean().backward()
optimizer.step()
if dist.get_rank() == 0:
    print(deepcompile.explain(model))
dist.destroy_process_group()
