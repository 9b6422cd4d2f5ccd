"""Looking inside a model: statistics and findings, their pictures, a training callback, and a runner for studies."""

from typing import TYPE_CHECKING, Any

from .alarms import Alarm
from .callback import DiagnosticsCallback
from .examination import diagnose
from .plots import plot_attention, plot_depth, plot_expert_load, plot_histograms
from .report import render_report, write_report
from .results import Diagnosis, Finding
from .study_plot import plot_study
from .study_results import Study
from .subjects import diagnose_each

if TYPE_CHECKING:
    from .study import run_study

__all__ = [
    "Alarm",
    "Diagnosis",
    "DiagnosticsCallback",
    "Finding",
    "Study",
    "diagnose",
    "diagnose_each",
    "plot_attention",
    "plot_depth",
    "plot_expert_load",
    "plot_histograms",
    "plot_study",
    "render_report",
    "run_study",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """The runner brings in `Trainer`, whose import takes longer than diagnosing a small model does."""
    if name != "run_study":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .study import run_study

    return run_study
