"""Noticing that a run has gone wrong, and saying where."""

import itertools
import math
import statistics
from collections import deque
from dataclasses import dataclass, field

from .findings import distance, place
from .results import Diagnosis, ratio

LEVEL_STEPS, NOISE_STEPS = 8, 50  # how many of the last losses give their level, and their noise
SPIKE_DEVIATIONS, SPIKE_SHARE = 6, 0.1  # a spike is above the level by both
NOTICEABLE_CHANGE = 2  # times; the batch alone moves a module's size by less


@dataclass
class Alarm:
    step: int
    layer: int | None  # the first one affected
    message: str
    diagnosis: Diagnosis = field(repr=False)


class LossWatch:
    """Medians, so that one spike does not hide the next. Noise is taken between neighbours, since the level falls."""

    def __init__(self) -> None:
        self.losses: deque[float] = deque(maxlen=NOISE_STEPS)

    def trouble_with(self, loss: float) -> str | None:
        if not math.isfinite(loss):
            return f"the loss is {loss}"
        earlier = list(self.losses)
        self.losses.append(loss)
        if len(earlier) < LEVEL_STEPS:
            return None
        # The longer median lags behind a falling loss, and the shorter one follows a spike that builds up.
        usual = min(statistics.median(earlier[-LEVEL_STEPS:]), statistics.median(earlier[-3:]))
        changes = [after - before for before, after in itertools.pairwise(earlier)]
        trend = statistics.median(changes)
        deviation = statistics.median(abs(change - trend) for change in changes)
        is_spike = loss > usual + max(SPIKE_DEVIATIONS * deviation, SPIKE_SHARE * usual)
        return f"the loss has spiked from about {usual:.3g} to {loss:.3g}" if is_spike else None


def first_affected(now: Diagnosis, before: Diagnosis | None, step_before: int) -> tuple[int | None, str]:
    """The layer and a sentence: a finding that is new, or else the first module whose output has changed much."""
    for finding in now.findings_since(before):
        if finding.layer is not None or finding.kind.startswith("non_finite"):
            return finding.layer, finding.message
    if before is None:
        return None, "No layer stands out, and there is no earlier step to compare with."
    changes = {name: ratio(now.modules[name].size, before.modules[name].size) for name in now.modules}
    # Training makes every layer drift. Halfway to the largest change is above that, and below the change's source.
    largest = max((distance(change) for change in changes.values() if 0 < change < math.inf), default=1)
    for name, change in changes.items():
        if distance(change) > max(NOTICEABLE_CHANGE, math.sqrt(largest)):
            layer = now.modules[name].layer
            return layer, (
                f"{place(layer)}: {name} is the first to have changed much. Its output is {change:.3g} times as large "
                f"as at step {step_before}."
            )
    return None, f"No module's output has doubled or halved since step {step_before}, so look at this step's data."
