"""NCCL's variables, read from the environment and from the files that NCCL itself reads."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from allrail.errors import ConfigError

SYSTEM_FILE = Path("/etc/nccl.conf")
_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?(NCCL_\w+)\s*=(.*?)(?:\s#.*)?")


class NcclValue(NamedTuple):
    text: str
    path: Path | None  # None if it comes from the environment.


def read_nccl_variables(user_file: str) -> dict[str, NcclValue]:
    """`user_file` is the value of NCCL_CONF_FILE, which replaces ~/.nccl.conf.

    As in NCCL, the first definition wins: the environment, the user's file, then the system's.
    """
    variables = {
        name: NcclValue(text, None) for name, text in os.environ.items() if name.startswith("NCCL_")
    }
    # Unlike Path.expanduser, this does not raise for a user without a home directory.
    user_path = Path(os.path.expanduser(user_file or "~/.nccl.conf"))  # noqa: PTH111
    for path in (user_path, SYSTEM_FILE):
        try:
            content = path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            continue  # NCCL skips a file that it cannot open.
        if "\0" in content:
            raise ConfigError(f"{path} contains NUL bytes. Save it as UTF-8")
        for line in content.splitlines():
            if match := _ASSIGNMENT.fullmatch(line):
                variables.setdefault(match[1], NcclValue(match[2], path))
    return variables
