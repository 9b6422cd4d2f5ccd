"""Makes the package importable from a clone where it is not installed, as on a GPU machine with no network."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))

import modeling_gpt2b  # noqa: E402

modeling_gpt2b.__path__.append(str(ROOT))  # `conversion/` and `hub_card/` install inside the package
