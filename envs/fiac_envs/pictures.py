"""Frames for environments that have no renderer of their own: `[height, width, 3]` bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_CELL = 40
_COLOURS = {
    **{"G": (0, 158, 115), "H": (60, 60, 70), "S": (200, 220, 240), "F": (240, 240, 240)},
    **{"P": (86, 180, 233), "|": (0, 0, 0)},  # a passenger, and a wall
}
_AGENT = (213, 94, 0)
_CHANNELS = np.array(
    [(230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (204, 121, 167), (255, 255, 255)]
)


def grid(rows: Sequence[Sequence[str]], cell: int, walls: Any = (), dot: str = "") -> np.ndarray:
    """A map of Start, Floor, Hazard, Goal and Passenger cells, with the agent in `cell`.

    Args:
        walls: the (row, column) of each cell that has a wall on its right.
        dot: the letter whose colour marks the agent's middle, if it carries something.
    """
    colours = np.array([[_COLOURS[letter] for letter in row] for row in rows], np.uint8)
    frame = colours.repeat(_CELL, axis=0).repeat(_CELL, axis=1)
    frame[::_CELL] = frame[:, ::_CELL] = 170
    for row, column in walls:
        edge = (column + 1) * _CELL
        frame[row * _CELL : (row + 1) * _CELL, edge - 2 : edge + 2] = _COLOURS["|"]
    centre = (np.array(divmod(int(cell), colours.shape[1])) + 0.5) * _CELL
    distance = np.hypot(*(np.indices(frame.shape[:2]) - centre[:, None, None]))
    frame[distance < 0.35 * _CELL] = _AGENT
    frame[distance < 0.18 * _CELL] = _COLOURS.get(dot, _AGENT)
    return frame


def channels(planes: Any) -> np.ndarray:
    """`[height, width]` or `[height, width, channels]` of flags, each channel in its own colour."""
    is_set = np.atleast_3d(planes) != 0
    topmost = is_set.shape[-1] - 1 - is_set[..., ::-1].argmax(axis=-1)
    colours = _CHANNELS[topmost % len(_CHANNELS)] * is_set.any(axis=-1, keepdims=True)
    return colours.astype(np.uint8)


def of_figure(figure: Any) -> np.ndarray:
    """The pixels of a pyplot figure, which is then closed."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    pyplot.close(figure)
    (canvas := FigureCanvasAgg(figure)).draw()
    return np.array(canvas.buffer_rgba())
