import json
import math

import numpy as np
import pytest

from tests.models.tiny import LLAMA
from viva_jax.models import Config
from viva_jax.models.attention import frequencies
from viva_jax.models.rules import tensor_recipes
from viva_jax.models.source import read_config
from viva_jax.weights.recipe import Recipe

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def test_the_rope_base_is_read_from_either_place():
    old = Config.from_dict(LLAMA | {"rope_theta": 500000.0, "rope_scaling": LLAMA3})
    new = Config.from_dict(LLAMA | {"rope_parameters": LLAMA3 | {"rope_theta": 500000.0}})
    assert old == new
    assert new.rope_theta == 500000
    assert Config.from_dict(json.loads(json.dumps(new.to_dict()))) == new


def test_the_constructor_reads_and_refuses_what_the_file_reader_does():
    values = LLAMA | {"head_dim": 16, "rope_scaling": LLAMA3, "eos_token_id": 2}
    assert {Config(**values)} == {Config.from_dict(values)}
    with pytest.raises(ValueError, match="RoPE type 'yarn'"):
        Config(**values | {"rope_scaling": (("rope_type", "yarn"), ("factor", 4))})


def test_llama3_keeps_short_waves_stretches_long_ones_and_blends_between():
    values = LLAMA | {"rope_theta": 500000.0, "head_dim": 128}
    plain = frequencies(Config.from_dict(values))
    ratio = frequencies(Config.from_dict(values | {"rope_scaling": LLAMA3})) / plain
    waves = 2 * math.pi / plain
    np.testing.assert_allclose(ratio[waves < 2048], 1)
    np.testing.assert_allclose(ratio[waves > 8192], 1 / 8)
    blend = (8192 / waves[32] - 1) / 3  # a wave of 4443 positions
    np.testing.assert_allclose(ratio[32], blend + (1 - blend) / 8, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*llama and qwen2"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "RoPE type 'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "RoPE type 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True}, "sliding"),
        ({"hidden_size": None}, "hidden_size"),
        ({"vocab_size": "256"}, "vocab_size"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        Config.from_dict(LLAMA | changes)


def test_stop_tokens_come_from_both_files(tmp_path):
    text = json.dumps(LLAMA | {"eos_token_id": 2}, indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 2]}')
    assert read_config(tmp_path).eos_token_id == (2, 7)


@pytest.mark.parametrize(
    ("tied", "recipe", "table", "head"),
    [
        (False, "int4", None, Recipe("int4")),
        (False, {"*lm_head*": None, "*": "int4"}, None, None),
        (True, "int4", None, None),
        (True, {"*lm_head*": None, "*norm*": None, "*": "int4"}, None, None),
        (True, {"lm_head": "int8", "*": "int4"}, None, Recipe("int8")),
        (True, {"*embed*": "int8", "*": "int4"}, Recipe("int8"), None),
        (True, {"*embed*": "int8", "lm_head": "int8", "*": "int4"}, Recipe("int8"), None),
        (True, {"*embed*": "int8", "lm_head": None, "*": "int4"}, Recipe("int8"), Recipe()),
    ],
)
def test_the_embedding_and_a_tied_head_change_only_by_name(tied, recipe, table, head):
    recipes = tensor_recipes(Config.from_dict(LLAMA | {"tie_word_embeddings": tied}), recipe)
    assert recipes.pop("model.embed_tokens.weight", None) == table
    assert recipes.pop("lm_head.weight", None) == head
    assert list(recipes.values()) == [Recipe("int4")] * 14


@pytest.mark.parametrize("pattern", ["*qkv_proj*", "model.layers.2.*", "*norm*"])
def test_a_rule_that_matches_no_layer_is_an_error(pattern):
    with pytest.raises(ValueError, match="matches no weight"):
        tensor_recipes(Config.from_dict(LLAMA), {pattern: "int8"})
