"""Writes the report of a soak test."""

import json
import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from allrail.doctor.sharing import sanitize_report
from allrail.doctor.soak_report import SoakReport


def check_report_path(path: Path | None) -> None:
    """Raise a ValueError unless `path` can be written. None is a new file in this directory."""
    directory = path.parent if path else Path()
    try:
        with suppress(FileNotFoundError):
            # Renaming over a symbolic link or a device would replace it, not write through it.
            if path and not stat.S_ISREG(path.lstat().st_mode):
                raise ValueError(f"{str(path)!r} exists and is not a regular file")
            if path:
                os.close(os.open(path, os.O_WRONLY))
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise ValueError(f"cannot write to {str(path or directory)!r}: {error.strerror}") from None


def format_report(report: SoakReport) -> str:
    return json.dumps(sanitize_report(report), indent=1)


def write_report(path: Path, report: SoakReport) -> None:
    """Replace `path` atomically, so that ranks on one file system can share it."""
    temporary_path = path.with_name(f".allrail-soak-{secrets.token_hex(8)}")
    try:
        with temporary_path.open("x") as file:
            file.write(format_report(report) + "\n")
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
