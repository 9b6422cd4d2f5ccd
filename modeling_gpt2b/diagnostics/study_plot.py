"""The picture of a study."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .figures import grid, legend_entries, line_style, literal
from .study_results import Study


def plot_study(study: Study, by: str = "step", axis: Axes | None = None) -> Figure:
    """Held-out loss by "step", by "length" or by a varied field: the seeds' mean, and one standard deviation."""
    curves = study.curves(by)
    if axis is None:
        _, (axis,) = grid(1, scale=1.8)
    points = list(dict.fromkeys(point for curve in curves.values() for point in curve))
    if all(isinstance(point, int | float) for point in points):
        points.sort()
    # Lengths, widths and rates come in multiples, and some values are words, so only steps get a true scale.
    places = {point: point if by == "step" else place for place, point in enumerate(points)}
    for number, curve in enumerate(curves.values()):
        means, deviations = np.array([(spread.mean, spread.deviation) for spread in curve.values()]).T
        axis.errorbar([places[point] for point in curve], means, deviations, capsize=2, **line_style(number))
    if by != "step" or len(points) <= 8:
        axis.set_xticks(list(places.values()), [literal(str(point)) for point in points])
    axis.set(xlabel={"step": "Step", "length": "Tokens in a window"}.get(by, literal(by)), ylabel="Held-out loss")
    if len(curves) > 1:
        axis.legend(*legend_entries(list(curves)), frameon=False, fontsize=8)
    return axis.figure  # type: ignore[return-value]
