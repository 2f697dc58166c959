"""A dispatch mode runs Python inside the runtime's own calls, and Python may free a tensor or a model at any time."""

import contextlib
import gc

import torch
from support import TINY_BUCKET_MB, against_eager, on_ranks, start, train
from torch.utils._python_dispatch import TorchDispatchMode


class FreesLate(TorchDispatchMode):
    """Keeps the operators' arguments until the next call of `trigger`, as garbage waits for a collection."""

    def __init__(self, trigger, *garbage):
        super().__init__()
        self.trigger, self.garbage, self.has_freed = trigger, list(garbage), False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is self.trigger and self.garbage:
            self.garbage.clear()
            gc.collect()
            self.has_freed = True
        self.garbage.append(args)
        return op(*args, **kwargs or {})


@against_eager([2], compiler=None, bucket_mb=TINY_BUCKET_MB)
def test_a_buffer_is_freed_while_another_is_allocated(run):
    mode = FreesLate(torch.ops.aten.empty.memory_format)
    with contextlib.nullcontext() if run.is_oracle else mode:
        train(run, 1)
    assert run.is_oracle or mode.has_freed


@on_ranks(world=1)
def test_a_model_is_freed_while_another_is_prepared():
    with FreesLate(torch.ops.aten.full.default, start(2, compiler=None)) as mode:
        run = start(2, compiler=None)
    assert mode.has_freed
    train(run, 1)
