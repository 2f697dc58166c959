"""The fork server imports this, so that new ranks inherit all that a first compilation loads and hashes."""

import gc

import torch

torch.compile(torch.mm)(torch.eye(2, requires_grad=True), torch.eye(2))  # needs no C++ kernel, and so no thread
torch.compiler.reset()
gc.freeze()
