"""Transformers' own model and config tests, on four GPT-2B designs and on stock GPT-2.

`make test-transformers` fetches them and runs this file, in a process of its own since they change global state.
"""

import os
import sys
import types
import unittest
from unittest import mock

import pytest
import torch
from helpers import LLAMA_LIKE
from transformers import (
    GPT2Config,
    GPT2ForSequenceClassification,
    GPT2ForTokenClassification,
    GPT2LMHeadModel,
    GPT2Model,
)
from transformers.models.auto import modeling_auto

import modeling_gpt2b as ours
from modeling_gpt2b.loading import LoadingMixin


def stand_in(name, **contents):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(contents)


# The source distribution has the top level of Transformers' tests, which imports from folders that it leaves out.
stand_in("upstream", __path__=[os.environ["TRANSFORMERS_TESTS"]])
stand_in("upstream.exporters.test_export", ExportTesterMixin=type("ExportTesterMixin", (), {}))
stand_in("upstream.generation.test_utils", GenerationTesterMixin=type("GenerationTesterMixin", (), {}))
stand_in("upstream.utils.test_configuration_utils", config_common_kwargs=None)

from upstream.test_configuration_common import ConfigTester  # noqa: E402
from upstream.test_modeling_common import ModelTesterMixin  # noqa: E402

# The tests choose a class's labels by its name in these tables.
modeling_auto.MODEL_MAPPING_NAMES["gpt2b"] = "GPT2BModel"
modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES["gpt2b"] = "GPT2BForSequenceClassification"
modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES["gpt2b"] = "GPT2BForTokenClassification"

SHAPE = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SKIPPED = {
    "test_generation_tester_mixin_inheritance": "The generation mixin is not in the source distribution.",
    "test_resize_position_vector_embeddings": "There is no `resize_position_embeddings`.",
    "test_eager_matches_sdpa_inference_24": "It looks for `output_attentions` in signatures that take it as a keyword.",
}
SKIPPED_FOR_OURS = {
    "test_bc_cache_name_forward": "Both names of the cache are taken, and neither is deprecated, as the test expects.",
    "test_can_capture_specific_layers_hidden_states": "It needs Transformers' output hooks. We test this ourselves.",
    "test_moe_models_record_router_logits": "It needs Transformers' output hooks. We test this ourselves.",
    "test_sliding_window_mask": "It needs a `use_sliding_window` field. Ours is `layer_types`.",
    "test_model_rope_scaling_frequencies": "It calls the rotary module with Llama's arguments.",
}
WITHOUT_ROPE = {"test_model_rope_scaling_from_config": "This design has no RoPE."}
# These load an empty checkpoint, to see how each weight is drawn. Users would be refused that.
LOADING_NOTHING = ("test_can_init_all_missing_weights", "test_model_weights_reload_no_missing_tied_weights")


class Inputs(types.SimpleNamespace):
    batch_size, seq_length, is_training = 13, 7, True

    def get_config(self):
        return self.config_class(**self.fields)

    def prepare_config_and_inputs_for_common(self):
        ids = torch.randint(3, 99, (self.batch_size, self.seq_length), generator=torch.Generator().manual_seed(0))
        return self.get_config(), {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril()}


class Common(ModelTesterMixin):
    config_class, fields = ours.GPT2BConfig, SHAPE | TOKENS | {"max_position_embeddings": 512}
    skipped = SKIPPED | SKIPPED_FOR_OURS
    all_model_classes = (
        ours.GPT2BModel,
        ours.GPT2BForCausalLM,
        ours.GPT2BForSequenceClassification,
        ours.GPT2BForTokenClassification,
    )
    test_can_init_all_missing_weights_before_2023 = True

    def setUp(self):
        for name, reason in self.skipped.items():
            if self._testMethodName.startswith(name):
                self.skipTest(reason)
        if self._testMethodName in LOADING_NOTHING:
            self.enterContext(mock.patch.object(LoadingMixin, "_rightly_new", lambda self, missing: missing))
        torch.manual_seed(0)
        self.model_tester = Inputs(config_class=self.config_class, fields=self.fields, **SHAPE)


class TestDefault(Common, unittest.TestCase):
    skipped = Common.skipped | WITHOUT_ROPE


class TestLlamaLike(Common, unittest.TestCase):
    fields = Common.fields | LLAMA_LIKE | {"num_key_value_heads": 1}


class TestAlibi(Common, unittest.TestCase):
    fields, skipped = Common.fields | {"position_embedding_type": "alibi"}, Common.skipped | WITHOUT_ROPE


class TestExperts(Common, unittest.TestCase):
    fields = Common.fields | LLAMA_LIKE | {"num_experts": 4, "output_router_logits": False}
    skipped = Common.skipped | {
        "test_training_gradient_checkpointing_use_reentrant_true": "Refused: it loses the balance loss's gradient."
    }


class TestStockGPT2(Common, unittest.TestCase):
    config_class, skipped = GPT2Config, SKIPPED
    fields = TOKENS | {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 512}
    all_model_classes = (GPT2Model, GPT2LMHeadModel, GPT2ForSequenceClassification, GPT2ForTokenClassification)


@pytest.mark.parametrize("check", [name for name in vars(ConfigTester) if name.startswith(("create_and", "check_"))])
@pytest.mark.parametrize("design", Common.__subclasses__())
def test_config(design, check):
    if check == "check_config_arguments_init":
        pytest.skip("Its table of arguments is not in the source distribution.")
    getattr(ConfigTester(unittest.TestCase(), design.config_class, **design.fields), check)()
