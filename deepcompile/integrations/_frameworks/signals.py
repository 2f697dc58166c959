"""Puts off Lightning's handlers for SIGTERM and SLURM's requeue signal until all ranks have ended one batch.

The handlers save and communicate, and a signal finds each rank at another point of a step.
"""

import signal
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer

from ..._zero.ranks.ranks import Ranks


class DeferredSignals(Callback):
    """Counts signals, and calls their handlers between batches. Lightning restores the handlers when it ends."""

    def __init__(self, ranks: Ranks, before_handling: Callable[[], None]) -> None:
        self._ranks, self._before_handling = ranks, before_handling
        self._handlers: dict[int, Any] = {}
        self._received, self._handled = Counter[int](), Counter[int]()  # a signal may reach this rank once handled
        self._validates_in_step = False

    def on_sanity_check_start(self, trainer: Trainer, *_: Any) -> None:
        self.on_train_start(trainer)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        requeue = getattr(trainer.strategy.cluster_environment, "requeue_signal", signal.SIGUSR1)  # type: ignore[attr-defined]
        for number in (requeue, signal.SIGTERM):
            handler = self._handlers.setdefault(number, signal.getsignal(number))
            if callable(handler) and threading.current_thread() is threading.main_thread():
                signal.signal(number, lambda number, frame: self._received.update([number]))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not trainer.fit_loop._should_accumulate():  # a checkpoint holds no gradients
            self._handle()

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        self._ranks.meet("the start of validation")
        counts = self._ranks.gather(list(trainer.num_val_batches))
        is_known = float("inf") not in counts[0] and all(each == counts[0] for each in counts)
        self._validates_in_step = is_known and not trainer.sanity_checking and not trainer.fit_loop._should_accumulate()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._validates_in_step:
            self._handle()

    def _handle(self) -> None:
        self._ranks.meet(purpose := "the end of a batch")
        counts = self._ranks.maximum([self._received[number] for number in self._handlers], purpose)
        for (number, handler), count in zip(self._handlers.items(), counts, strict=True):
            if count > self._handled[number] and callable(handler):
                self._handled[number] = count
                self._before_handling()
                handler(number, None)
