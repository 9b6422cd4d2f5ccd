"""Numbers and missing values, read alike from every file format."""

import json
import math
from decimal import Decimal
from typing import Any


class JsonFloat(float):
    """Remembers how the file spells it, since an answer of 3.10 is not the text 3.1."""

    __slots__ = ("spelling",)

    def __init__(self, spelling: str) -> None:
        self.spelling = str(spelling)


JSON = json.JSONDecoder(parse_float=JsonFloat)


def without_nan(value: Any) -> Any:
    """pandas writes NaN for a missing value, also in a column of text."""
    return None if isinstance(value, float) and math.isnan(value) else value


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else without_nan(value) in (None, [], {})


def number_as_text(value: Any) -> Any:
    """A number as a table's cell would hold it. Any other value stays as it is."""
    if isinstance(value, JsonFloat):
        return value.spelling
    if without_nan(value) is None:
        return None
    if type(value) not in (int, float, Decimal):
        return value
    number = Decimal(str(value))
    return format(number, "f") if abs(number.adjusted()) <= 20 else str(value)


def json_text(value: Any) -> str:
    """`json.dumps`, with numbers as the file spells them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json_text(str(key))}: {json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(json_text, value)) + "]"
    return value.spelling if isinstance(value, JsonFloat) else json.dumps(value, ensure_ascii=False)
