"""Work that most small runs skip, because it would take most of their time and they assert nothing of it."""

from contextlib import contextmanager
from unittest.mock import patch

from matplotlib.figure import Figure
from PIL import Image

SAVE_FIGURE = Figure.savefig


def skip_rendering(monkeypatch):
    """Figures are still built, but neither laid out nor rasterized."""
    monkeypatch.setattr(Figure, "savefig", lambda _, file, **__: Image.new("RGB", (1, 1)).save(file, "png"))


@contextmanager
def render_figures():
    """Undoes `skip_rendering`, as a decorator or a context. One run of each kind of experiment uses it."""
    with patch.object(Figure, "savefig", SAVE_FIGURE):
        yield


def shorten_supervised_check(monkeypatch):
    """A barely trained model always triggers it. test_gates.py runs it at its full length."""
    monkeypatch.setattr("truejepa.evaluation.supervised.MAX_STEPS", 2)
