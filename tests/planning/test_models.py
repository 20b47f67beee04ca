import json

import pytest

import viva_jax as vj
from tests.models.tiny import FAMILIES, random_decoder, write_model
from viva_jax.cli import main

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
QWEN3_30B = {"model_type": "qwen3_moe", "vocab_size": 151936, "num_hidden_layers": 48}
QWEN3_30B |= {"hidden_size": 2048, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


@pytest.fixture
def llama(tmp_path):
    """A folder with a config and no weights."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return tmp_path


@pytest.mark.parametrize(
    ("tied", "recipe"),
    [(False, "int4"), (True, {"*embed*": "int8", "lm_head": "int4", "*.q_proj": "int4"})],
)
def test_planned_bytes_are_the_loaded_models(tmp_path, tied, recipe):
    write_model(tmp_path, tie_word_embeddings=tied, torch_dtype="float32")
    (row,) = vj.models.plan(tmp_path, recipe, device="H100").rows
    assert row.weight_bytes == vj.models.load(tmp_path, recipe).nbytes


def test_planned_bytes_are_those_of_a_mixture_too(tmp_path):
    vj.models.save(tmp_path, random_decoder(**FAMILIES["gpt_oss"]))
    (row,) = vj.models.plan(tmp_path, {"*gate_proj": "int8"}, device="H100").rows
    assert row.weight_bytes == vj.models.load(tmp_path, {"*gate_proj": "int8"}).nbytes


@pytest.mark.parametrize(
    ("changes", "batch", "context", "measured"),
    [({}, 1, 544, 565), ({}, 1, 8224, 466), ({}, 32, 2080, 6433), (QWEN3_30B, 1, 544, 672)],
)
def test_speeds_are_near_those_of_the_decode_benchmark(changes, batch, context, measured):
    config = vj.models.Config.from_dict(LLAMA_8B | {"max_position_embeddings": 2**14} | changes)
    recipe = {"lm_head": "int8", "*": "int4"}
    plan = vj.models.plan(config, [recipe], device="H100", batch=batch, context=context)
    assert plan.rows[0].tokens_per_second == pytest.approx(measured, rel=0.05)


def test_a_step_reads_only_the_chosen_experts_and_a_windows_tokens():
    def seconds(batch=1, context=128, **changes):
        config = vj.models.Config.from_dict(LLAMA_8B | {"model_type": "mixtral"} | changes)
        plan = vj.models.plan(config, [None], device="L4", batch=batch, context=context)
        return batch / plan.rows[0].tokens_per_second

    expert = 32 * 3 * 4096 * 14336 * 2 / (0.95 * 300e9)  # in every block
    assert seconds(num_local_experts=64) == pytest.approx(seconds(), rel=0.01)
    assert seconds(num_experts_per_tok=3) - seconds() == pytest.approx(expert, rel=0.02)
    assert seconds(batch=16) - seconds() == pytest.approx(6 * expert, rel=0.02)
    assert seconds(context=65536, sliding_window=128) == seconds() < seconds(context=65536)


def test_the_command_takes_any_gpu_and_says_which_were_never_tried(llama, capsys):
    def plan(*words):
        assert main(["plan", str(llama), "--recipe", "int4", *words]) == 0
        return capsys.readouterr().out

    assert "checked on" not in plan("--device", "H100")
    assert "None was ever checked on the RTX 3090" in plan("--device", "3090")
    assert "peaks that are assumed" in plan("--memory", "12", "--bandwidth", "500")
    data = json.loads(plan("--memory", "12", "--bandwidth", "500", "--json"))
    assert [row["fits"] for row in data["rows"]] == [False, True] and not data["device_measured"]
    assert 80 < data["rows"][1]["tokens_per_second"] < 500e9 / 3.8e9


def test_the_cache_and_the_share_that_jax_takes_decide_what_fits(llama):
    def dense_and_int4(context):
        plan = vj.models.plan(llama, [None, "int4"], device="RTX 4090", context=context)
        assert plan.cache_bytes == context * 128 * 1024
        assert plan.rows[0].weight_bytes == 2 * 8_030_261_248
        return [(row.fits, row.memory_fraction) for row in plan.rows]

    assert dense_and_int4(4096) == [(True, None), (True, None)]
    assert dense_and_int4(24576) == [(False, 0.85), (True, None)]
    assert dense_and_int4(49152) == [(False, None), (True, None)]


def test_decoding_is_a_little_slower_than_reading_the_weights(llama):
    plan = vj.models.plan(llama, [None, "int4"], device="RTX 4090", context=128)
    embedding = 2 * 128256 * 4096  # of which a token reads one row
    for row in plan.rows:
        assert 0.6 < row.tokens_per_second * (row.weight_bytes - embedding) / 1008e9 < 1


def test_the_command_prints_a_table_or_json(llama, capsys):
    words = ["plan", str(llama), "--device", "RTX 4090", "--recipe", "int4", "--context", "24576"]
    assert main(words) == 0
    table = capsys.readouterr().out
    assert "at a fraction of 0.85" in table and "3.00 GiB of KV cache" in table
    assert "XLA_CLIENT_MEM_FRACTION" in table
    assert main([*words, "--json", "--group-size", "32"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["recipe"], row["fits"]) for row in rows] == [
        ("bfloat16", False),
        ("int4/32", True),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--device", "RTX 9090"], "--device: there are no figures for the device 'RTX 9090'"),
        (["--device", "H100", "--context", "200000"], "use 131072 or fewer"),
        (["--device", "H100", "--recipe", "int5"], "unknown recipe 'int5'"),
    ],
)
def test_the_command_names_what_is_wrong(llama, capsys, words, message):
    assert main(["plan", str(llama), *words]) == 1
    assert message in capsys.readouterr().err


def test_a_plan_calls_the_preset_by_its_name(llama):
    plan = vj.models.plan(llama, ["auto", {"*down_proj": "int8", "*": "auto"}], device="H100")
    assert [row.recipe for row in plan.rows] == ["auto", "*down_proj: int8, *: auto"]
