"""What all figures share."""

import io
import itertools
from collections.abc import Iterator
from typing import Any

import matplotlib.figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook shows by itself, and that leaves pyplot's state alone."""

    def __init__(self, width: float = 7.5, height: float = 4.2) -> None:
        super().__init__(figsize=(width, height), dpi=130, layout="constrained")

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def line_styles() -> Iterator[dict[str, Any]]:
    """Colour and dashes change together, so lines also differ in grey."""
    pairs = zip(itertools.cycle(COLOURS), itertools.cycle(_DASHES))
    return ({"color": colour, "linestyle": dashes} for colour, dashes in pairs)


def plain(text: Any) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")


def tidy(axes: Any, xlabel: str, ylabel: str) -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
