"""The report: one HTML page with its pictures inside it. It has no script, and asks the network for nothing."""

import base64
import io
import os
from importlib import resources
from pathlib import Path

import jinja2
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from . import plots
from .files import write_text

_SIGNATURE = '<meta name="generator" content="gpt2b diagnose">'
_SHADES = 32
_PALETTE = colormaps[plots.ATTENTION_COLORS](np.linspace(0, 1, _SHADES), bytes=True)[:, :3].tobytes()


def render_report(diagnoses: plots.Diagnoses) -> str:
    """The page for one diagnosis, or for several side by side under their names."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"picture": _picture, "heat_map": _heat_map, "label": plots.token_label, "figure": _figure}
    template = environment.from_string((resources.files(__package__) / "report.html.jinja").read_text("utf-8"))
    return template.render(models=plots.by_name(diagnoses), plots=plots)


def write_report(diagnoses: plots.Diagnoses, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """An earlier report at `path` is replaced. Any other file is kept, unless `overwrite` is set."""
    check_report_path(path, overwrite)
    write_text(path, render_report(diagnoses))


def check_report_path(path: str | os.PathLike[str], overwrite: bool) -> None:
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"{path} is a folder or a device. Name a file, such as report.html.")
    if path.exists() and not overwrite:
        with path.open("rb") as file:
            start = file.read(512)
        if start and _SIGNATURE.encode() not in start:
            raise FileExistsError(f"{path} is not a report. Name another file, or pass --overwrite (overwrite=True).")


def _picture(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return _address(buffer)


def _heat_map(attention: np.ndarray) -> str:
    """One pixel for each query and key. The page stretches it, and lays the tokens beside it as text."""
    shades = np.asarray(plots.ATTENTION_SCALE(np.nan_to_num(attention).clip(0, 1))) * (_SHADES - 1)
    image = Image.fromarray(shades.round().astype(np.uint8))
    image.putpalette(_PALETTE)
    buffer = io.BytesIO()
    image.save(buffer, format="png")
    return _address(buffer)


def _address(png: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _figure(value: float | None) -> str:
    return f"{value:.3g}" if isinstance(value, int | float) else "–"
