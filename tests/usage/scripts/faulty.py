"""Trains until rank 1 meets the fault named on the command line, between a forward and its backward."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import deepcompile

fault, stage, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

# On a busy machine, imports alone can set the ranks further apart than the short timeout allows.
(folder / f"imported{os.environ['RANK']}").touch()
while len(list(folder.glob("imported*"))) < 2:
    time.sleep(0.05)
deepcompile.init_distributed(timeout=timedelta(seconds=8 if fault == "stall" else 300))
deepcompile.prepare(model, optimizer, zero_stage=stage)
model.compile(backend="deepcompile", options={"compiler": "eager"})

for step in range(10**9 if fault == "endless" else 5):
    loss = model(torch.randn(4, 8)).square().mean()
    if step == 3 and dist.get_rank() == 1:
        print("rank 1 is at step 3", flush=True)
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raise":
            raise ValueError("a bad batch")
        if fault == "stall":
            signal.pause()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print("finished")  # with the group and the model still alive, as in many scripts
