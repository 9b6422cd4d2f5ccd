"""Reading, tokenizing and packing training data."""

from .options import DataError, ReadOptions
from .packing import PackedDataset, WindowCollator
from .prepare import PreparedData, prepare_data
from .sources import Source
from .tokenizer import train_tokenizer

__all__ = [
    "DataError",
    "PackedDataset",
    "PreparedData",
    "ReadOptions",
    "Source",
    "WindowCollator",
    "prepare_data",
    "train_tokenizer",
]
