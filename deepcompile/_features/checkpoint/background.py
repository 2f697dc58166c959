"""The thread that writes a checkpoint beside training, and what becomes of its failure. A process has one at a time."""

import atexit
import ctypes
import functools
import logging
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

_pending: list["BackgroundSave"] = []  # the last one, until a later call has waited for it
_untold: set[BaseException] = set()  # failures that no call has raised to the script


class Outcome(Future[None]):
    """A future whose failure can't go unnoticed: unless result() has raised it, the process exits with status 1."""

    def set_exception(self, exception: BaseException | None) -> None:
        if exception:
            _untold.add(exception)
        super().set_exception(exception)

    def result(self, timeout: float | None = None) -> None:
        _untold.discard(self.exception(timeout))
        super().result()

    def add_done_callback(self, fn: Callable[[Future[None]], object]) -> None:
        def call(future: Future[None]) -> None:
            try:
                fn(future)
            except Exception as error:  # a future only logs it
                _untold.add(RuntimeError(f"A callback raised {error!r}."))
                raise

        super().add_done_callback(call)


class BackgroundSave(Outcome):
    def __init__(self, folder: Path, write: Callable[[], None]) -> None:
        super().__init__()
        self.folder = folder.resolve()
        self.set_running_or_notify_cancel()  # one rank can't cancel what the others take part in
        if multiprocessing.parent_process():
            _watch_exit_of_child(os.getpid())
        # Python joins a thread that is no daemon before it exits, also in a child of multiprocessing.
        self.thread = threading.Thread(target=self._run, args=(write,), name="deepcompile-save", daemon=False)
        self.thread.start()
        _pending.append(self)

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            logging.getLogger("deepcompile").error("deepcompile: %s", error)  # the job may go on for long
            self.set_exception(error)
        else:
            self.set_result(None)


def wait_for_writer(folder: Path | None = None) -> None:
    """Waits for the background save, or only for one into `folder`. Raises its failure, unless result() has."""
    for save in list(_pending):
        if folder is None or folder.resolve() == save.folder:
            error = save.exception()
            if save.thread is not threading.current_thread():  # a callback of the future may export
                save.thread.join()  # so that its callbacks are over too
                _pending.clear()
            if error in _untold:
                _untold.remove(error)
                raise RuntimeError(f"An earlier background save failed, so this call did nothing. {error}") from error


def _ends_in_failure() -> bool:
    """Waits for the last save, and logs the failures that the script never heard of."""
    for save in _pending:
        save.thread.join()  # an exit handler may have started it, after Python has joined its threads
    for error in _untold:
        logging.getLogger("deepcompile").error(
            "deepcompile: a background save failed, so the exit status is 1. %s", error
        )
    return bool(_untold)


@atexit.register
def _set_exit_status() -> None:
    """Makes the exit status 1 after an untold failure. Only an exit handler of C's can, once files are closed."""
    if _ends_in_failure():
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


@functools.cache
def _watch_exit_of_child(pid: int) -> None:
    """Does the same for a forked child of multiprocessing, which runs only that module's finalizers at its exit."""

    def end() -> None:
        if _ends_in_failure():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)

    multiprocessing.util.Finalize(None, end, exitpriority=-sys.maxsize)


def _forget_in_child() -> None:
    """Forgets the thread and its failures, which stay with the parent."""
    _pending.clear()
    _untold.clear()


os.register_at_fork(after_in_child=_forget_in_child)
