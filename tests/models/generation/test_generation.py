import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import viva_jax as vj
from tests.models.families import logits_of, tiny
from tests.models.tiny import reference_logits, write_model
from viva_jax.models import Decoder, generate
from viva_jax.models.generation import loop, prefill, sampling
from viva_jax.weights.leaves import tree_bytes

PROMPTS = [[5, 9, 200, 31, 7], [77]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return Decoder(*write_model(folder), dtype="float32")


@pytest.fixture(scope="module")
def tokenizer(folder, model):
    return vj.models.load_tokenizer(folder)


def assert_greedy(model, prompt, new):
    logits = reference_logits(model.config, model.tensors(), prompt + new[:-1])
    assert new == logits[len(prompt) - 1 :].argmax(-1).tolist()


def test_the_first_token_comes_before_any_step_and_then_one_call_runs_ahead(model, monkeypatch):
    events, step = [], loop.decode_step
    monkeypatch.setattr(loop, "_by_blocks", lambda network: True)
    monkeypatch.setattr(loop, "decode_step", lambda *given: events.append("step") or step(*given))
    options = {"stop_tokens": (), "on_tokens": lambda *_: events.append("token")}
    generate(model, PROMPTS[0], max_new_tokens=4, **options)
    assert events == ["token", "step", "step", "token", "step", "token", "token"]


def test_each_row_of_a_ragged_batch_is_the_greedy_continuation(model):
    results = generate(model, PROMPTS, max_new_tokens=12)
    for prompt, new in zip(PROMPTS, results, strict=True):
        assert len(new) == 12
        assert_greedy(model, prompt, new)


def test_padding_on_either_side_changes_nothing(model):
    padded = jnp.array([[5, 9, 200, 31, 7, -1], [0, 0, 0, 0, 0, 77]])
    results = generate(model, padded, attention_mask=padded > 0, max_new_tokens=12)
    assert results == generate(model, PROMPTS, max_new_tokens=12)


def test_the_gpus_loop_on_a_prompt_in_chunks_and_a_full_cache(model, monkeypatch):
    monkeypatch.setattr(prefill, "chunk_lengths", lambda n: [64] * -(-n // 64))
    monkeypatch.setattr(loop, "on_cpu", lambda: False)
    monkeypatch.setattr(loop, "_by_blocks", lambda _: False)
    prompt = np.random.default_rng(0).integers(0, 256, 192).tolist()
    new = generate(model, prompt, max_new_tokens=64)
    assert len(new) == 64  # 192 + 64 slots fill the cache, and 8 does not divide 63
    assert_greedy(model, prompt, new)


def test_a_short_prompt_takes_like_blocks_together(tmp_path, monkeypatch):
    model = Decoder(*write_model(tmp_path, num_hidden_layers=8), dtype="float32")
    model.blocks[3].mlp.up_proj.backend = "xla"  # which sets this block apart
    runs, begin = [], prefill.begin
    for name in ("CPU_BLOCKS_PER_CALL", "GPU_BLOCKS_PER_CALL"):
        monkeypatch.setattr(prefill, name, 2)
    monkeypatch.setattr(prefill, "begin", lambda b, *rest: runs.append(len(b)) or begin(b, *rest))
    assert_greedy(model, PROMPTS[0], generate(model, PROMPTS[0], max_new_tokens=14))
    assert runs == [2, 1, 1, 2, 2]


def test_a_short_prompts_caches_grow_only_after_its_first_token(model, monkeypatch):
    events, resized = [], prefill._resized
    monkeypatch.setattr(prefill, "_resized", lambda *a: events.append(a[1]) or resized(*a))
    options = {"stop_tokens": (), "on_tokens": lambda *_: events.append("token")}
    generate(model, PROMPTS[0], max_new_tokens=12, **options)
    assert events[:3] == ["token", 128, "token"] and events.count(128) == 1


def test_only_a_prompt_with_small_caches_is_short(model, monkeypatch):
    network = loop.Network.of(model)
    monkeypatch.setattr(prefill, "PLACED_BYTES", tree_bytes(network.empty_caches(1, 32)))
    assert [prefill.is_short(network, [1] * n) for n in (1, 32, 33)] == [True, True, False]


def test_prompts_that_are_prefilled_in_several_groups(model, monkeypatch):
    for name, value in [("CPU_CHUNKS", (4, 8)), ("GPU_CHUNKS", (4, 8)), ("GROUP_TOKENS", 24)]:
        monkeypatch.setattr(prefill, name, value)
    rng = np.random.default_rng(0)
    batch = [rng.integers(0, 256, n).tolist() for n in (3, 12, 90, 1, 16, 7, 2)]
    groups = prefill.prompt_groups(dict(enumerate(batch)), len(batch))
    assert [group.rows.tolist() for group in groups] == [[2], [4, 1, 5], [0, 6, 3, 7]]
    for prompt, new in zip(batch, generate(model, batch, max_new_tokens=4), strict=True):
        assert_greedy(model, prompt, new)


@pytest.mark.parametrize(
    ("lengths", "shapes"),
    [([3] * 160 + [2000], 2), ([2048] * 32, 1), (list(range(1, 8000, 37)), 7), ([5, 300], 1)],
)
def test_prefill_takes_bounded_memory_little_padding_and_few_shapes(monkeypatch, lengths, shapes):
    monkeypatch.setattr(prefill, "on_cpu", lambda: True)
    groups = list(prefill.prompt_groups(dict(enumerate([1] * n for n in lengths)), len(lengths)))
    assert {row for group in groups for row in group.rows} >= set(range(len(lengths)))
    padded = sum(sum(prefill.chunk_lengths(n)) for n in lengths)
    assert sum(g.ids.size for g in groups) <= 2 * padded
    found = {(len(g.rows), n) for g in groups for n in prefill.chunk_lengths(g.counts[0])}
    assert len(found) <= shapes
    assert all(rows * chunk <= prefill.GROUP_TOKENS for rows, chunk in found)


@pytest.mark.usefixtures("full_precision")
def test_rows_that_outgrow_longropes_short_factors_get_the_tokens_of_a_pass_without_a_cache(
    shared_data, monkeypatch
):
    one = tiny(shared_data, "phi3")  # it switches after 16 tokens
    ids = one.ids[0].tolist()

    def assert_uncached(prompt, new):
        whole = np.tile(np.resize(prompt + new, 40), (len(new), 1))
        ends = len(prompt) + np.arange(len(new))
        logits = np.asarray(logits_of(one.model, whole, np.arange(40) < ends[:, None]))
        assert new == logits[np.arange(len(new)), ends - 1].argmax(-1).tolist()

    def eight_steps(network, state):
        steps = [(state := loop.decode_step(network, state)[0]).tokens for _ in range(8)]
        return state, np.stack(steps, 1)

    prompts = [ids[:12], ids[:16], ids[:17], ids[:2]]
    monkeypatch.setattr(loop, "decode_steps", eight_steps)
    monkeypatch.setattr(loop, "_by_blocks", lambda _: False)
    for prompt, new in zip(
        prompts, generate(one.model, prompts, max_new_tokens=18, stop_tokens=()), strict=True
    ):
        assert_uncached(prompt, new)
    cache = loop.PrefixCache()
    for before, after in [(ids[:4], ids[:20]), (ids[:20], ids[:10])]:
        list(loop.generate_tokens(one.model, [before], 2, sampling.make_sampler(), cache))
        new = loop.generate_tokens(one.model, [after], 18, sampling.make_sampler(), cache)
        assert_uncached(after, np.hstack([*new])[0].tolist())


def test_a_row_ends_at_its_own_stop_token(model):
    first, second = generate(model, PROMPTS, max_new_tokens=12)
    stop = next(token for token in first[3:] if token not in first[:3] + second)
    heard = [[], []]
    results = generate(
        model,
        PROMPTS,
        max_new_tokens=12,
        stop_tokens=[stop],
        on_tokens=lambda row, tokens: heard[row].extend(tokens),
    )
    assert results == heard == [first[: first.index(stop)], second]
    config = dataclasses.replace(model.config, eos_token_id=(first[0], second[0]))
    ending = Decoder(config, model.tensors(), dtype="float32")
    assert generate(ending, PROMPTS, max_new_tokens=1) == [[], []]


def test_other_lengths_and_temperatures_compile_nothing(model, caplog):
    options = {"temperature": 0.7, "top_p": 0.9, "max_new_tokens": 9}
    first = generate(model, PROMPTS, **options)
    with jax.log_compiles():
        for length in (2, 9, 16):
            generate(model, [[1] * length, [2]], temperature=1.3, top_p=0.5, max_new_tokens=length)
        assert generate(model, PROMPTS, **options) == first
        assert generate(model, PROMPTS, **options, seed=1) != first
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1.0, 1.0, [0.15, 0.5, 0.05, 0.3]),
        (0.5, 1.0, [0.15**2, 0.5**2, 0.05**2, 0.3**2]),
        (1.0, 0.7, [0, 0.5, 0, 0.3]),
        (1.0, 1e-6, [0, 1, 0, 0]),
        (1e-30, 1.0, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(temperature, top_p, weights):
    logits = np.tile(np.log(np.float32([0.15, 0.5, 0.05, 0.3])), (20000, 1))
    tokens, _ = sampling.sample(logits, sampling.make_sampler(temperature, top_p, 0))
    shares = np.bincount(tokens, minlength=4) / len(tokens)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.015)
    np.testing.assert_array_equal(shares == 0, np.equal(weights, 0))


def test_texts_give_texts_and_one_prompt_gives_one_result(model, tokenizer):
    ids = generate(model, [[104, 105], [33]], max_new_tokens=5)
    texts = generate(model, ["hi", "!"], tokenizer=tokenizer, max_new_tokens=5)
    assert texts == [bytes(row).decode(errors="replace") for row in ids]
    assert generate(model, "hi", tokenizer=tokenizer, max_new_tokens=5) == texts[0]
    assert generate(model, np.array([104, 105]), max_new_tokens=5) == ids[0]
    assert generate(model, PROMPTS, max_new_tokens=0) == [[], []]


def test_adapters_take_part_in_generation(model):
    tuned = vj.training.add_lora(model, rank=2, targets="*q_proj", rngs=nnx.Rngs(0))
    nnx.update(tuned, jax.tree.map(lambda factor: factor + 0.2, nnx.state(tuned, nnx.LoRAParam)))
    new = generate(tuned, PROMPTS, max_new_tokens=6)
    assert new != generate(model, PROMPTS, max_new_tokens=6)
    assert_greedy(vj.training.merge_lora(tuned), PROMPTS[0], new[0])
    with pytest.raises(ValueError, match="q_proj is set up for training"):
        tuned.tensors()


def test_logits_that_are_not_finite_are_an_error(model):
    tensors = model.tensors() | {"model.norm.weight": jnp.full(64, jnp.nan)}
    with pytest.raises(ValueError, match=r"not finite: its weight model\.norm\.scale holds NaN"):
        generate(Decoder(model.config, tensors, dtype="float32"), PROMPTS, max_new_tokens=1)


@pytest.mark.parametrize(
    ("batch", "options", "error", "message"),
    [
        ("hi", {}, TypeError, "tokenizer"),
        (5, {}, TypeError, "prompts must be"),
        ([[1], []], {}, ValueError, "prompt 1 has no tokens"),
        ([1, 256], {}, ValueError, "token id 256"),
        ([1], {"max_new_tokens": 1024}, ValueError, "context of 1024"),
        ([1], {"max_new_tokens": 1.5}, TypeError, "max_new_tokens"),
        ([1], {"temperature": -1}, ValueError, "temperature"),
        ([1], {"top_p": 0}, ValueError, "top_p"),
        ([[1, 2]], {"attention_mask": [[1]]}, ValueError, "attention_mask"),
        ([[1, 2]], {"attention_mask": [[-1e9, 0]]}, ValueError, "1 for a token and 0 for padding"),
    ],
)
def test_bad_calls_are_refused(model, batch, options, error, message):
    with pytest.raises(error, match=message):
        generate(model, batch, **options)
