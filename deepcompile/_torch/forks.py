"""Keeps a forked child, such as a DataLoader worker, from destroying what belongs to its parent.

A child inherits its parent's uncollected garbage, but no threads and no CUDA context. A destructor that joins a
thread or frees a CUDA event crashes there.
"""

import ctypes
import os
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

_kept: Any = WeakIdKeyDictionary()


def keep_in_children(holder: object) -> None:
    """Makes sure that no forked child destroys `holder`, or what it holds. Its life in this process is unchanged."""
    _kept[holder] = None


def _leak_all() -> None:
    for holder in list(_kept):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))  # a list would let go when the child exits


os.register_at_fork(after_in_child=_leak_all)
