"""What a study measured: its runs, their means and spread, and the file that keeps them."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .files import json_ready, write_text

FORMAT_VERSION = 1


@dataclass
class Run:
    key: str  # stands for everything that decided the run
    variant: dict[str, Any]
    seed: int
    parameters: int
    by_step: dict[int, float]  # held-out loss at the training length; the last is NaN if the run diverged
    by_length: dict[int, float]  # held-out loss at the end, the training length first

    @property
    def loss(self) -> float:
        return next(iter(self.by_length.values()))

    def losses(self, by: str) -> dict[Any, float]:
        if by in ("step", "length"):
            return self.by_step if by == "step" else self.by_length
        value = self.variant[by]
        return {value if type(value) in (int, float) else str(value): self.loss}


class Spread(NamedTuple):
    """Over the seeds that did not diverge."""

    mean: float
    deviation: float  # the sample's; NaN for a single seed
    diverged: int

    @classmethod
    def of(cls, losses: Sequence[float]) -> "Spread":
        finite = [loss for loss in losses if math.isfinite(loss)]
        deviation = float(np.std(finite, ddof=1)) if len(finite) > 1 else math.nan
        return cls(float(np.mean(finite)) if finite else math.nan, deviation, len(losses) - len(finite))

    def __str__(self) -> str:
        if math.isnan(self.mean):
            return "diverged"
        text = f"{self.mean:.3f}" + ("" if math.isnan(self.deviation) else f" ± {self.deviation:.3f}")
        return f"{text} ({self.diverged} diverged)" if self.diverged else text


@dataclass
class Study:
    runs: list[Run]

    def where(self, **settings: Any) -> "Study":
        """The runs whose variant has these settings."""
        return Study([run for run in self.runs if all(run.variant.get(name) == settings[name] for name in settings)])

    def by_variant(self, apart_from: str | None = None) -> dict[str, list[Run]]:
        """Each variant's runs, under a label made of the settings in which the variants differ."""
        first = self.runs[0].variant if self.runs else {}
        unsaid = {name for name in first if all(run.variant.get(name, ...) == first[name] for run in self.runs)}
        groups: dict[str, list[Run]] = {}
        for run in self.runs:
            said = (f"{name}={value}" for name, value in run.variant.items() if name not in {*unsaid, apart_from})
            groups.setdefault(", ".join(said) or "base", []).append(run)
        return groups

    def curves(self, by: str = "step") -> dict[str, dict[Any, Spread]]:
        """Each variant's held-out loss over its seeds: by "step", by window "length", or by a field that was varied."""
        if by not in ("step", "length") and not all(by in run.variant for run in self.runs):
            raise ValueError(f"`by` must be 'step', 'length' or a field that every variant sets, not {by!r}.")
        curves = {}
        for label, runs in self.by_variant(apart_from=by).items():
            losses = defaultdict(list)
            for run in runs:
                for point, loss in run.losses(by).items():
                    losses[point].append(loss)
            points = sorted(losses) if all(isinstance(point, int | float) for point in losses) else losses
            curves[label] = {point: Spread.of(losses[point]) for point in points}
        return curves

    def table(self) -> str:
        """Markdown: each variant's final held-out loss at each length, as mean ± standard deviation over the seeds."""
        curves = self.curves("length")
        lengths = sorted({length for curve in curves.values() for length in curve})
        rows = [["Variant", "Parameters", "Seeds", *(f"Loss at {length} tokens" for length in lengths)]]
        for label, runs in self.by_variant().items():
            losses = (str(curves[label].get(length, "")) for length in lengths)
            rows.append([label.replace("|", r"\|"), f"{runs[0].parameters:,}", str(len(runs)), *losses])
        lines = [f"| {' | '.join(row)} |" for row in rows]
        return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])

    def save(self, path: str | os.PathLike[str]) -> None:
        stored = {"study_format": FORMAT_VERSION, "runs": [json_ready(asdict(run)) for run in self.runs]}
        write_text(path, json.dumps(stored, default=str) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Study":
        try:
            stored = json.loads(Path(path).expanduser().read_bytes())
            version = stored["study_format"]
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{path} does not hold a study's results. Name another file.") from None
        if version > FORMAT_VERSION:
            raise ValueError(f"{path} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade gpt2b.")
        for run in stored["runs"]:
            for name in ("by_step", "by_length"):
                run[name] = {int(point): math.nan if loss is None else loss for point, loss in run[name].items()}
        return cls([Run(**run) for run in stored["runs"]])
