"""The fork server imports this, so that new ranks inherit all that a first compilation loads and hashes."""

import gc

import torch

# With no C++ kernel and no backward, it starts no thread that a fork would lose.
torch.compile(torch.mm)(torch.eye(2), torch.eye(2))
torch.compiler.reset()
gc.freeze()
