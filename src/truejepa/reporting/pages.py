"""Renders Jinja templates. Names from users are escaped."""

import base64
import re
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, select_autoescape

from truejepa.reporting import terminal


def render(template: str, package: str | None = None, /, **values: Any) -> str:
    """`template` is looked up in this package, then in `package`."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(name, ".") for name in (__package__, package) if name]),
        autoescape=select_autoescape(["html.jinja"]),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "number": terminal.format_number,
        "interval": terminal.format_interval,
        "base64": lambda content: base64.b64encode(content).decode(),
        "markdown": _escape_markdown,
    }
    return templates.get_template(template).render(**values)


def _escape_markdown(text: str) -> str:
    """An underscore inside a word means nothing to Markdown, and stays readable."""
    return re.sub(r"[\\`*<>\[\]|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
