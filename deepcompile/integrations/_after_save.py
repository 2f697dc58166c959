"""What an integration does once a save has committed."""

import logging
from collections.abc import Callable
from concurrent.futures import Future

from .._features.checkpoint.background import Outcome


class AfterSave:
    """Steps that must not come before a save's commit, such as removing an older checkpoint.

    They run in order on the writer's thread, for which the next save and the exit wait. A failure skips the rest.
    """

    def __init__(self, save: Future[None] | None = None) -> None:
        self._save = save
        self._steps: Future[None] | None = None  # the last one

    def then(self, step: Callable[[], object]) -> None:
        """Runs the step after the commit and the earlier steps. Without a background save, that is at once."""
        if (save := self._save) is None:
            step()
            return
        earlier, this = self._steps, Outcome()

        def run(_: object) -> None:
            failure = earlier and earlier.exception()
            try:
                if not (failure or save.exception()):
                    step()
            except Exception as error:
                logging.getLogger("deepcompile").error("deepcompile: after a background save: %s", error)
                failure = error
            this.set_exception(failure) if failure else this.set_result(None)

        self._steps = this
        (earlier or save).add_done_callback(run)

    def wait_for_commit(self) -> None:
        """Waits for the save. Its failure is the same on all ranks, and is raised once."""
        save, self._save = self._save, None
        if save:
            save.result()

    def wait(self) -> None:
        """Waits for the save and for this rank's steps, and raises their failure."""
        self.wait_for_commit()
        self.wait_for_steps()

    def wait_for_steps(self) -> None:
        steps, self._steps = self._steps, None
        if steps:
            steps.result()
