"""Fetch the tests of the installed Transformers, run `common_suite.py`, and count the outcomes for each design."""

import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path

import pytest


class Tally:
    def __init__(self):
        self.outcomes = {}

    def pytest_runtest_logreport(self, report):
        # A test fails if any of its parts does, and is skipped if all of its subtests are.
        if report.when == "call" or not report.passed:
            parts = self.outcomes.setdefault(report.nodeid, {True: set(), False: set()})
            parts[isinstance(report, pytest.SubtestReport)].add(report.outcome)

    def pytest_terminal_summary(self, terminalreporter):
        counts = defaultdict(Counter)
        for test, parts in sorted(self.outcomes.items()):
            seen = parts[True] | (parts[False] - {"passed"}) or {"passed"}
            counts[re.search(r"Test(\w+)", test)[1]][min(seen, key=["failed", "passed", "skipped"].index)] += 1
        for design, count in counts.items():
            terminalreporter.write_line(
                f"{design:10} {count['passed']:4} passed {count['skipped']:4} skipped {count['failed']:4} failed"
            )


def fetch_tests(folder):
    download = ["download", "-q", "--no-deps", "--no-binary", "transformers", "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", *download, f"transformers=={version('transformers')}"], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, [part for part in archive if "/tests/" in part.name], filter="data")
    (tests,) = folder.glob("*/tests")
    (tests / "__init__.py").touch()
    return tests


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRANSFORMERS_TESTS"] = str(fetch_tests(Path(scratch)))
        # Without our --strict-markers, since theirs are not registered here.
        options = ["-q", "-n", "2", "-o", "addopts=--import-mode=importlib", "--disable-warnings", *sys.argv[1:]]
        sys.exit(pytest.main([str(Path(__file__).with_name("common_suite.py")), *options], plugins=[Tally()]))
