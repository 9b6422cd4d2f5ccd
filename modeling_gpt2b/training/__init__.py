"""The training recipe, on one device or many."""

from .arguments import GPT2BTrainingArguments
from .evaluation import evaluate
from .job import Job
from .run import train
from .trainer import GPT2BTrainer

__all__ = ["GPT2BTrainer", "GPT2BTrainingArguments", "Job", "evaluate", "train"]
