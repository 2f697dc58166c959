"""Stands in for CUDA graphs on a CPU, so that all of capture() but its cuda.py runs over gloo.

Like a CUDA graph, a tape changes no memory while it is recorded, and replays on the very tensors that it saw.
"""

import contextlib
import functools
import traceback
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from deepcompile._torch import ops
from deepcompile._zero import kernels
from deepcompile._zero.sharded.tensor import ShardedTensor
from support.pool import device


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps, self.memory = [], []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(each, ShardedTensor) for each in types):
            return NotImplemented
        kwargs = kwargs or {}
        if op.namespace == "dc":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        frames = traceback.extract_stack(limit=5)
        has_no_kernel = op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler"
        if has_no_kernel or any("fused_adam" in each.filename for each in frames):
            return op(*args, **kwargs)  # Adam counts its steps on the host
        if op is torch.ops.aten._local_scalar_dense.default:
            if any((frame.filename, frame.name) == ("<string>", "guard") for frame in frames):
                return op(*args)  # torch 2.11 guards a Python float by way of a tensor on the host
            if any(".item()" in frame.line for frame in frames):
                raise RuntimeError("called a synchronizing CUDA operation")
            return 0  # the runtime skips a clip factor of one on a CPU
        call = functools.partial(self._call, op, *tree_map_only(torch.Tensor, self._by_address, (args, kwargs)))
        if op.namespace == "c10d":
            self.steps.append(lambda: dist.Work.unbox(tree_leaves(call())[-1]).wait())
            (done := torch.futures.Future()).set_result([])
            work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
            return (args[0], work) if len(op._schema.returns) == 2 else work
        if op._schema.is_mutable:
            self.steps.append(call)
            return kwargs.get("out", args[0]) if op._schema.returns else None
        result = call()
        outputs = [each.detach() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.memory += outputs
        if "empty" in op.__name__:
            outputs[0].untyped_storage().fill_(0)  # so that it holds valid indices
        elif outputs:
            self.steps.append(lambda: [out.copy_(new) for out, new in zip(outputs, _tensors(call()), strict=True)])
        return result

    def _by_address(self, tensor):
        """A parameter's storage is a slice of its bucket's, and may later be given other memory."""
        self.memory.append(tensor := tensor.detach())
        is_slice = tensor.layout == torch.strided and tensor.numel() and not tensor.untyped_storage().resizable()
        return ops.load().borrow(tensor) if is_slice else tensor

    @staticmethod
    def _call(op, args, kwargs):
        return op(*args, **kwargs)

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for step in self.steps:
                step()


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class TapeRecorder:
    obstacle = None

    def __init__(self, device):
        self.device = device

    def record(self, body):
        tape, adam_step = Tape(), kernels.adam_step

        def launch(*args):
            tape.steps.append(functools.partial(adam_step, *args))

        with mock.patch.object(kernels, "adam_step", launch), tape:
            body()
        return tape

    def discard(self, tape):
        tape.steps = None

    def upload(self, rows, table):
        table.copy_(torch.tensor(rows))

    def live_addresses(self):
        return set()


@contextlib.contextmanager
def replaying():
    """Inside, capture() replays on whatever device the ranks have."""
    from deepcompile._features.capture import cuda

    if device().type == "cuda":
        yield
        return
    with (
        mock.patch.object(cuda, "recorder_for", TapeRecorder),
        mock.patch.object(kernels, "can_clip", lambda *_: False),
    ):
        yield
