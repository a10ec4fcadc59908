"""What all figures share."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib.figure
import numpy as np

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook shows by itself, and that leaves pyplot's state alone."""

    def __init__(self, width: float = 7.5, height: float = 4.2) -> None:
        super().__init__(figsize=(width, height), dpi=130, layout="constrained")

    def savefig(self, *arguments: Any, **options: Any) -> None:
        # Conferences refuse the Type 3 fonts that matplotlib embeds by default.
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def canvas(
    ax: Any,
    count: int = 1,
    columns: int | None = None,
    size: tuple[float, float] = (3.2, 2.8),
    share: str = "xy",
) -> tuple[Any, list[Any]]:
    """A figure and its panels: a user's own `ax`, or else `count` new ones of `size` inches."""
    if ax is not None:
        panels = list(np.ravel(ax))
        return panels[0].get_figure(root=True), panels
    columns = columns or (count if count < 4 else math.ceil(count**0.5))
    rows = math.ceil(count / columns)
    figure = Figure(max(size[0] * columns, 6), max(size[1] * rows + 0.6, 4.2))
    grid = figure.subplots(rows, columns, squeeze=False, sharex="x" in share, sharey="y" in share)
    for spare in grid.flat[count:]:
        spare.remove()
    return figure, list(grid.flat[:count])


def band(axes: Any, x: Any, bounds: Sequence[Any], label: Any, style: dict[str, Any]) -> None:
    """A line through the first of `bounds`, and a shade between the other two."""
    axes.plot(x, bounds[0], label=plain(label), **style)
    axes.fill_between(x, *bounds[1:], color=style["color"], alpha=0.18, linewidth=0)


def legend(owner: Any, panels: Sequence[Any]) -> None:
    """One entry a line. Our own figure grows to hold them beside its panels."""
    lines = {line.get_label(): line for axes in panels for line in axes.lines}
    if not isinstance(owner, Figure):
        owner.legend(lines.values(), lines, frameon=False, fontsize="small")
        return
    made = owner.legend(lines.values(), lines, loc="outside right center", frameon=False)
    width, height = np.divide(made.get_window_extent().size, owner.dpi)
    owner.set_size_inches(owner.get_figwidth() + width, max(owner.get_figheight(), height + 0.4))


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
