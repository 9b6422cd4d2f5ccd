"""Writing a page or a JSON file whole or not at all."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..folders import staged_folder


def write_text(path: str | os.PathLike[str], text: str) -> None:
    target = Path(path).expanduser()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Name a file in it.")
    with staged_folder(target.parent) as staging:
        (staging / target.name).write_text(text, encoding="utf-8")


def json_ready(value: Any) -> Any:
    """JSON has no NaN or infinity, so these become None."""
    if isinstance(value, Mapping):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
