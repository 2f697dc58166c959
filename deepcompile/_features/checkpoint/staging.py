"""Copies what a rank will write to host memory, so that the writer touches neither the model nor the device.

torch's stagers don't fit shards, which are views of buckets or temporaries. DefaultStager copies a view's whole
storage, can't reuse a temporary's buffer, and in torch 2.11 fails on its second use. BlockingAsyncStager can reuse
buffers only on CUDA and for an unchanging set of keys, and needs all masters on the device at once.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._torch import forks
from .dcp.ranges import FlatRange

_kept: Any = WeakIdKeyDictionary()  # by model


class Staging:
    """Host buffers by key. The writer owns them from one `copying` until it is done."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._buffers: dict[str, Tensor] = {}
        forks.keep_in_children(self)

    @contextlib.contextmanager
    def copying(self, shards: Iterable[tuple[str, FlatRange]]) -> Iterator[dict[str, FlatRange]]:
        """Yields the copies. Those from a GPU arrive while the block runs, and are complete when it ends."""
        earlier, self._buffers = self._buffers, {}
        copies, devices = {}, set()
        for key, shard in shards:
            values, buffer = shard.values, earlier.pop(key, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (values.shape, values.dtype):
                with torch.inference_mode(False):  # or a later save outside it could not fill the buffer
                    buffer = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=self._pinned)
            self._buffers[key] = buffer.copy_(values, non_blocking=self._pinned)
            copies[key] = shard.holding(buffer)
            devices.add(values.device)
        yield copies
        for device in devices:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()


def staging_for(model: nn.Module, device: torch.device, keep: bool) -> Staging:
    """The buffers that are kept for the model's lifetime. A save that doesn't `keep` them may still use them."""
    if keep and model not in _kept:
        _kept[model] = Staging(pinned=device.type == "cuda")
    return _kept.get(model) or Staging(pinned=False)
