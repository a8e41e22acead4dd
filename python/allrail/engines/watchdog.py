"""Ends a worker whose group has failed, so that an idle engine reports the failure too.

An engine monitors only the workers on its own host, and would otherwise stay healthy.
"""

import os

from allrail.engines.groups import check_all_groups
from allrail.engines.periodic import PeriodicTask
from allrail.errors import AllrailError
from allrail.log import Log

# In seconds. In a normal shutdown, a peer may close its groups before this worker is told to stop.
_EXIT_DELAY = 2.0
_TASK = PeriodicTask("allrail-watchdog", interval=0.25)


def start_watchdog() -> None:
    _TASK.start(_exit_on_failure)


def stop_watchdog() -> None:
    _TASK.stop()


def _exit_on_failure() -> None:
    try:
        check_all_groups()
    except AllrailError as error:
        if _TASK.sleep(_EXIT_DELAY):
            Log(None).error(f"this worker exits because a group has failed: {error}")
            os._exit(1)  # The main thread may be blocked in one of the engine's own calls.
