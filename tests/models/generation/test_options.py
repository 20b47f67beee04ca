"""top_k, min_p, the repetition penalty and stop strings."""

import jax
import numpy as np
import pytest

import viva_jax as vj
from tests.models.test_templates import BOS, EOS, write_tokenizer
from tests.models.tiny import reference_logits, write_model
from viva_jax.models import Decoder, generate
from viva_jax.models.generation import loop, sampling
from viva_jax.models.generation.sampling import make_sampler, sample
from viva_jax.models.generation.stopping import StoppingStream
from viva_jax.ops import selection


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return Decoder(*write_model(folder), dtype="float32")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"top_k": 3}, [0.15, 0.5, 0, 0.3]),
        ({"top_k": 10**12}, [0.15, 0.5, 0.05, 0.3]),
        ({"min_p": 0.4}, [0, 0.5, 0, 0.3]),
        ({"min_p": 1}, [0, 1, 0, 0]),
        # Each of these would keep other tokens in another order.
        ({"min_p": 0.4, "temperature": 0.5}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"top_p": 0.6, "min_p": 0.4}, [0, 0.5, 0, 0.3]),
        ({"repetition_penalty": 2, "top_k": 2}, [0, 0.25, 0, 0.3]),
        ({"repetition_penalty": 3, "top_k": 2}, [0.15, 0, 0, 0.3]),
    ],
)
def test_tokens_are_drawn_as_in_transformers(options, weights):
    logits = np.tile(np.log(np.float32([0.15, 0.5, 0.05, 0.3])), (20000, 1))
    sampler = make_sampler(**{"temperature": 1} | options).after([[1, 1]] * len(logits), 4)
    shares = np.bincount(sample(logits, sampler)[0], minlength=4) / len(logits)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.015)
    np.testing.assert_array_equal(shares == 0, np.equal(weights, 0))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_top_k_and_top_p_keep_the_tokens_that_a_sort_would(monkeypatch, on_gpu):
    monkeypatch.setattr(selection, "on_gpu", lambda: on_gpu)
    logits = np.random.default_rng(0).standard_normal((4, 999), np.float32)
    logits *= np.float32([[1e-30], [1], [3], [40]])
    logits[2], logits[1, ::3] = logits[2].round(1), -np.inf
    logits -= logits.max(-1, keepdims=True)
    better = logits[:, None, :] > logits[:, :, None]
    truncated = jax.jit(lambda *given: sampling._truncated(*given))
    for top_k, top_p in [(1, 0.5), (50, 0.999), (700, 0.9), (5000, 0.3), (5000, 1e-40)]:
        weights = np.exp(np.float64(logits)) * (better.sum(-1) < top_k)
        above = (better * weights[:, None]).sum(-1) / weights.sum(-1, keepdims=True)
        found = truncated(logits, make_sampler(1, top_p, top_k=top_k))
        kept = (above < top_p * (1 - 1e-6)) & (weights > 0)
        assert (kept <= np.isfinite(found)).all()
        assert (np.isfinite(found) <= (above < top_p * (1 + 1e-6))).all()


@pytest.mark.parametrize(("format", "top"), [("fp8", 448), ("int8", 127)])
def test_an_8_bit_cache_rounds_each_head_of_each_token_and_no_more(model, format, top):
    def stored(head):
        scale = np.abs(head).max(-1, keepdims=True) / top
        codes = (head / scale).astype(jax.numpy.float8_e4m3fn) if format == "fp8" else head / scale
        return scale * (np.float64(codes) if format == "fp8" else codes.round())

    prompt = [5, 9, 5, 200]
    new = generate(model, prompt, max_new_tokens=12, cache_format=format)
    logits = reference_logits(model.config, model.tensors(), prompt + new, stored, len(prompt))
    assert new == logits[3:-1].argmax(-1).tolist()
    assert format == "int8" or new != generate(model, prompt, max_new_tokens=12)


def test_tokens_far_apart_in_the_vocabulary_are_drawn_by_their_probability():
    weights = np.zeros(600)
    weights[[0, 255, 256, 599]] = 0.1, 0.2, 0.3, 0.4
    logits = np.tile(np.float32([np.log(w) if w else -np.inf for w in weights]), (10000, 1))
    shares = np.bincount(sample(logits, make_sampler(1.0))[0]) / len(logits)
    np.testing.assert_allclose(shares, weights, atol=0.015)
    np.testing.assert_array_equal(shares == 0, weights == 0)


@pytest.mark.parametrize("on_host", [True, False])
def test_the_penalty_counts_each_rows_own_tokens_once(model, monkeypatch, on_host):
    monkeypatch.setattr(loop, "_by_blocks", lambda _: on_host)
    prompts = [[5, 9, 5, 200], [77]]
    results = generate(model, prompts, max_new_tokens=24, repetition_penalty=1.4)
    assert results != generate(model, prompts, max_new_tokens=24)
    for prompt, new in zip(prompts, results, strict=True):
        ids = prompt + new
        logits = reference_logits(model.config, model.tensors(), ids)
        for end in range(len(prompt), len(ids)):
            row, seen = logits[end - 1], ids[:end]
            row[seen] *= np.where(row[seen] < 0, 1.4, 1 / 1.4)
            assert row.argmax() == ids[end]


@pytest.mark.parametrize(
    ("prompt", "new", "stops", "pieces", "count"),
    [
        (b"x", b"abaabc!", ["abc"], ["ab", "a"], 6),
        (b"x", b"1ab", ["abc"], ["1", "ab"], 3),
        (b"x", b"1abcd", ["c", "abc", "abcd"], ["1"], 4),
        (b"x", "a龍b".encode(), ["龍"], ["a"], 4),
        (b"stop", b"go", ["stop"], ["g", "o"], 2),
        (b"st", b"opx", ["stop"], [], 2),
        (b"x", [97, BOS, 98, EOS, 99], ["</s>"], ["a", "b"], 4),
    ],
)
def test_text_comes_as_soon_as_it_cannot_begin_a_stop_string(
    tokenizer, prompt, new, stops, pieces, count
):
    stream = StoppingStream(tokenizer, list(prompt), stops)
    found = [*(stream.add([token]) for token in new), stream.add([], last=True)]
    assert ([piece for piece in found if piece], stream.count) == (pieces, count)
    assert StoppingStream(tokenizer, list(prompt), stops).add(new, last=True) == "".join(pieces)


def test_a_row_ends_at_its_own_stop_string(folder, model):
    options = {"tokenizer": vj.models.load_tokenizer(folder), "max_new_tokens": 24}
    prompts = ["hi", [104, 105]]
    text, ids = generate(model, prompts, **options)
    stop = next(token for token in ids[3:] if token < 128 and token not in ids[:3])
    assert generate(model, prompts, stop_strings=chr(stop), **options) == [
        text[: text.index(chr(stop))],
        ids[: ids.index(stop) + 1],
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cache_format": "int4"}, ValueError, 'cache_format must be "fp8", "int8"'),
        ({"top_k": -1}, ValueError, "top_k"),
        ({"top_k": 0.5}, TypeError, "top_k"),
        ({"min_p": 1.5}, ValueError, "min_p"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ({"repetition_penalty": float("nan")}, ValueError, "repetition_penalty"),
        ({"stop_strings": ["a", ""]}, ValueError, "empty string"),
        ({"stop_strings": [3]}, TypeError, "stop_strings"),
        ({"stop_strings": "a"}, TypeError, "tokenizer"),
    ],
)
def test_bad_options_are_refused(model, options, error, message):
    with pytest.raises(error, match=message):
        generate(model, [1], **options)
