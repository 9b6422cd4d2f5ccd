"""Tokenizers with the chat templates of the installed TRL, and a view of what is trained on."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from modeling_gpt2b.data import ReadOptions, Source
from modeling_gpt2b.data.encoding import UNSCORED, Encoder
from modeling_gpt2b.data.options import Tally

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_TOKEN_NAME = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")


def byte_level():
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return backend


def templated(name, eos="</s>", bos="<s>", adds_bos=False):
    """One token for each byte, and a special one for each name in the template."""
    template = (TEMPLATES / f"{name}.jinja").read_text("utf-8")
    backend = byte_level()
    backend.add_special_tokens(sorted({eos, bos, *_TOKEN_NAME.findall(template)}))
    if adds_bos:
        special = [(bos, backend.token_to_id(bos))]
        backend.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=special)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, bos_token=bos, chat_template=template)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments, name="tide"):
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(description="Gives the tide.", argument="port"):
    schema = {"type": "object", "properties": {argument: {"type": "string", "description": "A harbour."}}}
    return {"type": "function", "function": {"name": "tide", "description": description, "parameters": schema}}


def jsonl(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


class Trained:
    """The documents that a file gives: `ids`, and `runs` of scored tokens as (all ids before the run, the run)."""

    def __init__(self, path, tokenizer, encoder=None, **options):
        self.tokenizer, self.tally, self.ids, self.runs = tokenizer, Tally(), [], []
        examples = Source([path], ReadOptions(**options)).examples(self.tally, bool(tokenizer.chat_template))
        for document in (encoder or Encoder(tokenizer, None)).encode(examples, self.tally):
            ids = []
            for is_scored, group in itertools.groupby(document.ids, lambda token: token < UNSCORED):
                run = [token % UNSCORED for token in group]
                if is_scored:
                    self.runs.append((list(ids), run))
                ids += run
            self.ids.append(ids)

    @property
    def text(self):
        return "".join(map(self.tokenizer.decode, self.ids))

    @property
    def scored(self):
        return [self.tokenizer.decode(run) for _, run in self.runs]
