"""What an engine's front end knows about its workers' weights."""

from collections.abc import Sequence

from allrail.engines.updates.index import VersionIndex
from allrail.engines.updates.request import UpdateError, describe_error
from allrail.engines.updates.worker import Outcome

STARTED_REQUESTS_MESSAGE = (
    "the engine has unfinished requests, which would continue with another version. Let them"
    " finish or abort them"
)


class WeightState:
    """`role` distinguishes the target model from a draft model, which is updated separately."""

    def __init__(self) -> None:
        self.revisions: dict[str, str] = {}  # By role. Absent before the first update.
        self._failures: dict[str, str] = {}  # By role, for each model that is not intact.

    def get_rejection_message(self) -> str:
        """Returns why the engine must not serve requests, or an empty string."""
        causes = (f"a weight update failed: {cause}" for cause in self._failures.values())
        return next((str(UpdateError(cause, intact=False)) for cause in causes), "")

    def record_outcomes(self, role: str, index: VersionIndex, outcomes: Sequence[Outcome]) -> None:
        """Raises UpdateError if any of `outcomes` is a failure."""
        if not (error := next((each.error for each in outcomes if each.error), "")):
            self.revisions[role] = index.revision
            self._failures.pop(role, None)
            return
        if any(each.is_modified for each in outcomes):
            self.revisions.pop(role, None)
            self._failures[role] = error
        raise UpdateError(error, intact=not self._failures)

    def make_error(self, error: Exception) -> UpdateError:
        return UpdateError(describe_error(error), intact=not self._failures)
