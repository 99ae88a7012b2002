"""How a command ends on an error that the user can fix."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from truejepa.errors import TrueJepaError
from truejepa.progress import console

DISK_FULL_REMEDY, READ_ONLY_REMEDY = (
    "Free some space there, and repeat the command",
    "Choose a directory that you may write",
)
REMEDIES = {errno.ENOSPC: DISK_FULL_REMEDY, errno.EDQUOT: DISK_FULL_REMEDY, errno.EROFS: READ_ONLY_REMEDY}


def format_error(error: Exception | str) -> str:
    if isinstance(error, OSError) and error.errno in REMEDIES:
        return f"Cannot write {error.filename or 'to the disk'}: {error.strerror}. {REMEDIES[error.errno]}."
    if isinstance(error, PermissionError) and error.filename:
        return (
            f"Cannot use {error.filename}: {error.strerror}. Change its permissions, or choose another path."
        )
    return str(error)


def exit_with_error(error: Exception | str) -> NoReturn:
    console.print(f"Error: {format_error(error)}")
    sys.exit(1)


@contextmanager
def report_errors() -> Iterator[None]:
    try:
        yield
    except (TrueJepaError, OSError) as error:
        exit_with_error(error)
