"""The course of a framework's save: all ranks fill a hidden folder, and then rank 0 publishes it."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import nn

import deepcompile

from ..._zero.ranks.ranks import Ranks
from .._after_save import AfterSave
from . import folders


@contextlib.contextmanager
def together(ranks: Ranks, purpose: str) -> Iterator[None]:
    """Ends a block on all ranks together, with the failure of any. Those that wait serve the others' stage-3 reads."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    ranks.meet(purpose)
    with ranks.together():
        if failure:
            raise failure


def finish_commit(ranks: Ranks, folder: Path, purpose: str) -> None:
    """Completes a commit that was cut off, so that the ranks can read the folder. Collective."""
    with together(ranks, purpose):
        if ranks.rank == 0:
            folders.finish(folder)


class Saves:
    """One save at a time, blocking or in the background."""

    def __init__(self) -> None:
        self._after = AfterSave()
        self._shards: Future[None] | None = None
        self._hidden: Path | None = None  # on rank 0, until the save has been waited for

    @contextlib.contextmanager
    def staging(
        self, ranks: Ranks, purpose: str, place: Callable[[], Path], publish: Callable[[Path], None]
    ) -> Iterator[Path]:
        """Yields the hidden folder that `place` names. Once it is complete, rank 0 calls `publish`. Collective."""
        self.wait(ranks, purpose)
        with ranks.together():
            if ranks.rank == 0:
                self._hidden = place()
                folders.make_empty(self._hidden)
        hidden, self._shards = ranks.gather(self._hidden)[0], None
        try:
            yield hidden
            ranks.meet(f"the end of {purpose}")
            self._after = AfterSave(self._shards)
            with ranks.together():
                if ranks.rank == 0:
                    self.then(lambda: publish(hidden))
        except Exception:
            self._clean_up()
            raise

    def save_shards(self, folder: Path, model: nn.Module, optimizers: Any, **options: bool) -> None:
        """Saves a model's shards, inside `staging`. Each such save waits for the one before."""
        self._shards = deepcompile.save(folder, model, optimizers, **options)

    def then(self, step: Callable[[], object]) -> None:
        """Runs the step once the last save is published, and never if that fails."""
        self._after.then(step)

    def wait(self, ranks: Ranks, purpose: str) -> None:
        """Returns when the last save is in its place, or raises its failure on all ranks."""
        ranks.meet(purpose)
        with ranks.together():
            self.wait_alone()

    def wait_alone(self) -> None:
        """Waits for this rank's part of the last save. On rank 0 that is all of it."""
        try:
            self._after.wait()
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        hidden, self._hidden = self._hidden, None
        if hidden:
            shutil.rmtree(hidden, ignore_errors=True)
