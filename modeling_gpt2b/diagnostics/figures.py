"""The look that all plots share. Nothing here touches pyplot or its global state."""

import io
import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
_PANEL_WIDTH, _PANEL_HEIGHT = 3.7, 2.7


class Picture(Figure):
    """A figure that a notebook shows without pyplot having been used."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def literal(text: str) -> str:
    """matplotlib reads what lies between two dollar signs as a formula."""
    return text.replace("$", r"\$")


def line_style(number: int) -> dict[str, Any]:
    turn, place = divmod(number, len(_PALETTE))
    return {"color": _PALETTE[place], "linestyle": ("-", "--", ":", "-.")[turn % 4], "marker": "o", "markersize": 3}


def grid(
    count: int, columns: int = 1, scale: float = 1.0, square: bool = False, legend: Sequence[str] = ()
) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels. `legend` names the lines, in the order of `line_style`."""
    columns = max(min(columns, count), 1)
    rows, legend_rows = max(math.ceil(count / columns), 1), math.ceil(len(legend) / columns) if any(legend) else 0
    width, height = (3.2, 3.2) if square else (_PANEL_WIDTH * scale, _PANEL_HEIGHT * scale)
    figure = Picture(figsize=(width * columns, height * rows + 0.25 * legend_rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
    if legend_rows:
        figure.legend(*legend_entries(legend), loc="outside upper center", ncols=columns, frameon=False)
    return figure, axes


def legend_entries(names: Sequence[str]) -> tuple[list[Line2D], list[str]]:
    # The space keeps a name that starts with an underscore, which matplotlib would leave out.
    labels = [f" {literal(name)}" for name in names]
    return [Line2D([], [], **line_style(number)) for number in range(len(names))], labels
