"""The architectures that convert in and out. To add one, describe it in a file of its own and list it here."""

from .gpt2 import GPT2
from .gpt_neox import GPT_NEOX
from .llama import LLAMA
from .mistral import MISTRAL
from .mixtral import MIXTRAL
from .mpt import MPT
from .opt import OPT
from .qwen2 import QWEN2
from .qwen3 import QWEN3

FAMILIES = {family.name: family for family in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, GPT_NEOX, MPT, OPT)}
