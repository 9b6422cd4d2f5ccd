"""Looking inside a model: statistics and findings, their pictures, a training callback, and a runner for studies."""

from .alarms import Alarm
from .callback import DiagnosticsCallback
from .examination import diagnose
from .plots import plot_attention, plot_depth, plot_expert_load, plot_histograms, plot_study
from .report import render_report, write_report
from .results import Diagnosis, Finding
from .study import run_study
from .study_results import Study
from .subjects import diagnose_each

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
