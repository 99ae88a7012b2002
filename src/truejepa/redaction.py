"""Removes local filesystem paths from configs and reports that leave the machine."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from markupsafe import escape

REDACTED_PATH = "(local path withheld)"
# A relative path looks like a metric name or a Hugging Face repository, so only its key identifies it.
PATH_KEY = re.compile(r"(^|_)(source|weights|(dir|file)?path|dir|directory|folder|file|init_from)s?$")
PATH_PREFIX = re.compile(r"(/|~[\w-]*/|\.\.?/|file://|[A-Za-z]:\\).")
# Names within the data, which may start with a slash and must keep matching those in samples.csv.
NAME_KEYS = frozenset({"groups", "held_out_episodes", "held_out_groups", "axes", "state_axes", "units"})


class PathRedactor:
    """Collects the paths in `documents`, which are nested dicts and lists, and replaces them anywhere."""

    def __init__(self, *documents: Any) -> None:
        paths = {path for document in documents for path in _find_paths(document)}
        # Error messages and pages contain a path in its normalized, repr or HTML form.
        paths |= {str(Path.home()) + path[1:] for path in paths if path.startswith("~/")}
        paths |= {str(Path(path)) for path in paths}
        paths |= {repr(path)[1:-1] for path in paths}
        paths |= {str(escape(path)) for path in paths}
        # A name without a separator may be an ordinary word in free text.
        patterns = [re.escape(p) for p in sorted(paths, key=len, reverse=True) if re.search(r"[/\\].", p)]
        self._pattern = re.compile(rf"(?<![\w/+])(?:{'|'.join(patterns) or '(?!)'})(?!\w)")

    def redact(self, value: Any, key: str = "") -> Any:
        """Return a copy of a string or a nested document with `REDACTED_PATH` in place of each path."""
        if isinstance(value, dict):
            return {name: self.redact(item, str(name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact(item, key) for item in value]
        if not isinstance(value, str):
            return value
        return REDACTED_PATH if _is_path(value, key) else self._pattern.sub(REDACTED_PATH, value)


def _find_paths(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _find_paths(item, str(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_paths(item, key)
    elif isinstance(value, str) and _is_path(value, key):
        yield value


def _is_path(value: str, key: str) -> bool:
    if key in NAME_KEYS:
        return False
    return bool(PATH_PREFIX.match(value) or (PATH_KEY.search(key) and value and "://" not in value))
