"""`vj.attention` and its cache, against one token and one head at a time in NumPy."""

import functools
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from viva_jax.kernels.device import Gpu
from viva_jax.ops.attention import cudnn, xla

BATCH, LENGTH, HEADS, KV_HEADS, WIDTH = 3, 20, 4, 2, 8
CLOSE = {"atol": 1e-5, "rtol": 0}
MASK = np.array([[1] * 20, [0, 0, 1, 1, 0] * 4, [1] * 3 + [0] * 17], bool)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


QKV = [normal(BATCH, LENGTH, n, WIDTH, seed=i) for i, n in enumerate([HEADS, KV_HEADS, KV_HEADS])]
ANGLES = normal(BATCH, LENGTH, 3)  # which leave two of each head's eight unturned
EVERYTHING = {
    "token_mask": MASK,
    "rope": (1.1 * np.cos(ANGLES), 1.1 * np.sin(ANGLES)),
    "q_norm": normal(HEADS, WIDTH),
    "k_norm": normal(WIDTH),
    "norm_eps": 0.1,
    "scale": 0.6,
    "window": 5,
    "soft_cap": 2.0,
    "sinks": normal(HEADS),
}


def reference(q, k, v, token_mask=None, rope=None, q_norm=None, k_norm=None, **options):
    def prepared(x, gain):
        x = np.array(x, np.float64)
        if gain is not None:
            x *= gain / np.sqrt((x**2).mean(-1, keepdims=True) + options["norm_eps"])
        if rope is not None:
            n = rope[0].shape[-1]
            turned = (x[..., :n] + 1j * x[..., n : 2 * n]) * (rope[0] + 1j * rope[1])[:, :, None]
            x[..., :n], x[..., n : 2 * n] = turned.real, turned.imag
        return x

    q, k, y = prepared(q, q_norm), prepared(k, k_norm), np.zeros(q.shape)
    real = np.ones(q.shape[:2], bool) if token_mask is None else token_mask
    for row, token in np.argwhere(real):
        seen = np.flatnonzero(real[row, : token + 1])[-options.get("window", token + 1) :]
        for head in range(q.shape[2]):
            shared = head * k.shape[2] // q.shape[2]
            scores = k[row, seen, shared] @ q[row, token, head] * options.get("scale", WIDTH**-0.5)
            if cap := options.get("soft_cap"):
                scores = cap * np.tanh(scores / cap)
            sink = np.exp(options["sinks"][head]) if "sinks" in options else 0
            weights = np.exp(scores) / (np.exp(scores).sum() + sink)
            y[row, token, head] = weights @ v[row, seen, shared]
    return y


@pytest.fixture
def limits(monkeypatch):
    """Sets the XLA path's sizes, which compiled programs do not know of."""

    def change(**sizes):
        for name, size in sizes.items():
            for prefix in ("CPU_", "GPU_") if name in ("SLOTS", "SCORES") else ("",):
                monkeypatch.setattr(xla, prefix + name, size)
        vj.ops.attention.api._apply.clear_cache()

    yield change
    vj.ops.attention.api._apply.clear_cache()


def in_pieces(cache, edges, options, qkv=QKV):
    """The tokens between each two edges in a call of their own."""
    ys = []
    for piece in map(slice, edges, edges[1:]):
        cut = {n: options[n] for n in ("token_mask", "rope") if n in options}
        q, k, v, cut = jax.tree.map(lambda a, piece=piece: a[:, piece], (*qkv, cut))
        y, cache = vj.attention(q, k, v, cache, **options | cut, fresh=not piece.start)
        ys.append(y)
    return np.concatenate(ys, 1), cache


def dequantized(cache):
    """Keys and values `[batch, capacity, heads, head_dim]`."""
    dtype = jnp.float8_e4m3fn if cache.format == "fp8" else np.int8
    for codes, scales in [(cache.keys, cache.key_scales), (cache.values, cache.value_scales)]:
        values = np.asarray(codes).view(dtype).astype(np.float32)
        yield (values * np.asarray(scales)[..., None]).swapaxes(1, 2)


def test_it_is_jaxs_causal_attention(full_precision):
    expected = jax.nn.dot_product_attention(*QKV, is_causal=True)
    np.testing.assert_allclose(vj.attention(*QKV), expected, **CLOSE)


@pytest.mark.parametrize("options", [EVERYTHING, {"window": 3}])
def test_chunks_and_loops_of_queries_give_the_reference(limits, options):
    limits(SMALLEST_CHUNK=10, SCORES=BATCH * HEADS * 20 * 4)
    np.testing.assert_allclose(vj.attention(*QKV, **options), reference(*QKV, **options), **CLOSE)


@pytest.mark.parametrize("options", [EVERYTHING, {"token_mask": MASK}])
def test_a_ragged_batch_in_pieces_gives_the_reference(limits, options):
    limits(SLOTS=3)
    qkv = [np.where(MASK[..., None, None], x, np.nan) for x in QKV]
    stale = vj.KVCache.empty(BATCH, 20, KV_HEADS, WIDTH, "float32")
    stale = jax.tree.map(lambda a: np.full(a.shape, 7, a.dtype), stale)
    y, cache = in_pieces(stale, [0, 6, 7, 13, 19, 20], options, qkv)
    np.testing.assert_allclose(y, reference(*QKV, **options), **CLOSE)
    np.testing.assert_array_equal(cache.lengths, MASK.sum(1))


def test_gradients_match_finite_differences():
    given = dict(zip("qkv", QKV, strict=True))
    given |= {name: EVERYTHING[name] for name in ("q_norm", "k_norm", "sinks")}
    weights, step = normal(*QKV[0].shape, seed=9), 1e-5
    found = jax.jit(jax.grad(lambda a: (vj.attention(**EVERYTHING | a) * weights).sum()))(given)
    for name, array in given.items():
        way = step * normal(*array.shape, seed=8).astype(np.float64)
        up, down = (reference(**EVERYTHING | given | {name: array + s}) for s in (way, -way))
        expected = ((up - down) * weights).sum() / 2
        assert (np.asarray(found[name]) * way).sum() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("splits", [1, 8, 64])
def test_a_sink_counts_once_however_the_context_is_split(limits, splits):
    limits(SLOTS=1024 // splits)
    zero, ones = np.zeros((1, 1, 1, 8), np.float32), np.ones((1, 1, 1024, 8), np.float32)
    cache = vj.KVCache(0 * ones, ones, np.int32([1023]))
    for window, seen in [(64, 64), (None, 1024)]:
        y, _ = vj.attention(zero, zero, zero + 1, cache, window=window, sinks=np.float32([0]))
        np.testing.assert_allclose(y, seen / (seen + 1), rtol=1e-6)


@pytest.mark.parametrize(("window", "seen"), [(None, slice(0, 16)), (4, slice(7, 11))])
def test_a_step_reads_only_the_blocks_that_it_sees(limits, window, seen):
    limits(SLOTS=8)
    values = np.full((1, 1, 64, 8), np.nan, np.float32)  # which any weight, even 0, would pass on
    values[:, :, seen] = 3
    three = np.full((1, 1, 1, 8), 3, np.float32)
    y, _ = vj.attention(*[three] * 3, vj.KVCache(values, values, np.int32([10])), window=window)
    np.testing.assert_allclose(y, 3, rtol=1e-6)


@pytest.mark.parametrize("format", [None, "fp8", "int8"])
def test_a_step_updates_a_donated_cache_in_place(format):
    cache = jax.eval_shape(lambda: vj.KVCache.empty(2, 32768, 2, 64, format=format))
    heads = [jax.ShapeDtypeStruct((2, 1, 2, 64), jnp.bfloat16)] * 3
    step = jax.jit(functools.partial(vj.attention, window=512), donate_argnums=3)
    memory = step.lower(*heads, cache).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * cache.keys.size * cache.keys.dtype.itemsize
    assert memory.temp_size_in_bytes < cache.keys.size / 4


def test_a_long_sequence_never_holds_all_its_scores():
    heads = [jax.ShapeDtypeStruct((1, 32768, n, 16), jnp.float32) for n in (4, 2, 2)]
    memory = jax.jit(vj.attention).lower(*heads).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * 4 * xla.max_scores()


@pytest.mark.parametrize(("format", "error"), [("fp8", 2**-4), ("int8", 1 / 254)])
def test_each_token_of_an_8_bit_cache_has_its_own_scale(format, error):
    k = np.clip(normal(1, 300, 2, 8), -1, 1)
    k[0, 0] *= 0.01
    k[0, 299, 0, 0], k[0, 100] = 2000, 0
    empty = vj.KVCache.empty(1, 300, 2, 8, format=format)
    _, warm = vj.attention(*[np.full((1, 1, 2, 8), 50, np.float32)] * 3, empty, fresh=True)
    for start in (empty, warm):
        _, cache = in_pieces(start, [0, 1, 300], {}, [0 * k, k, -k])
        assert (cache.format, cache.keys.dtype.itemsize) == (format, 1)
        for found, x in zip(dequantized(cache), (k, -k), strict=True):
            assert (abs(found - x) <= 1.001 * error * abs(x).max(-1, keepdims=True)).all()


@pytest.mark.parametrize(("format", "dtype"), [("fp8", "float16"), ("int8", "float32")])
def test_an_8_bit_cache_is_read_with_its_scales(format, dtype):
    q, k, v = (x.astype(dtype) for x in (QKV[0], QKV[1], QKV[2] / 256))
    y, cache = vj.attention(q, k, v, vj.KVCache.empty(BATCH, 32, KV_HEADS, WIDTH, format=format))
    k, v = (x[:, :LENGTH] for x in dequantized(cache))
    bound = (2**-8 if dtype == "float16" else 1e-5) * abs(v).max()
    np.testing.assert_allclose(y, reference(q, k, v), atol=bound)


def test_a_long_sum_over_an_fp8_cache_loses_no_small_term():
    values = np.full((1, 1, 65536, 8), 2**-6, jnp.float8_e4m3fn)
    values[:, :, 0], ones = 256, np.ones((1, 1, 65536), np.float32)
    codes = values.view(np.uint8)
    cache = vj.KVCache(0 * codes, codes, np.int32([65535]), ones, ones)
    zero = jnp.zeros((1, 1, 1, 8), jnp.bfloat16)
    y, _ = vj.attention(zero, zero, zero + 2**-6, cache)
    np.testing.assert_array_equal(np.float32(y) * 65536, 1280)


@pytest.fixture
def h100(monkeypatch, limits):
    """cuDNN's path, for an H100 that is not there."""
    limits()
    monkeypatch.setattr(cudnn, "default_gpu", lambda: Gpu.of("H100", 90, 132))
    monkeypatch.setattr(cudnn, "_works", cudnn._works.__wrapped__)
    monkeypatch.setattr(cudnn, "FEWEST_TOKENS", 16)
    cudnn._both.clear_cache()


def lowered_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def test_a_prompt_lowers_to_cudnn_where_that_serves(h100, monkeypatch):
    flash = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(flash, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "can_run", lambda: False)
    half = [x.astype(jnp.bfloat16) for x in QKV]

    def on_cudnn(qkv=half, wrap=lambda f: f, **options):
        text = lowered_for_cuda(wrap(functools.partial(vj.attention, **options)), *qkv)
        return "__cudnn$fmhaSoftmax" in text

    cache = vj.KVCache.empty(BATCH, 32, KV_HEADS, WIDTH, format="int8")
    assert on_cudnn(window=5, token_mask=MASK, cache=cache, fresh=True)
    assert on_cudnn([x[:, None] for x in half], functools.partial(jax.vmap, in_axes=1))
    assert not on_cudnn(wrap=lambda f: lambda *qkv: jax.jvp(f, qkv, qkv)[1])
    gradient = jax.grad(lambda *qkv: vj.attention(*qkv, token_mask=MASK[:, 1:]).sum())
    assert "fmhaSoftmaxBackward" in lowered_for_cuda(gradient, *(x[:, 1:] for x in half))
    assert not any([on_cudnn(QKV), on_cudnn(soft_cap=1), on_cudnn(sinks=normal(HEADS))])
    assert not on_cudnn([x[..., :4] for x in half])


@pytest.mark.parametrize("faulty", [False, True])
def test_cudnn_gets_the_right_problem_and_is_dropped_if_it_errs(h100, monkeypatch, faulty):
    calls, attend = [], jax.nn.dot_product_attention

    def stand_in(*qkv, implementation, **options):
        calls.append(qkv[0].shape[1])
        wide = (x.astype(jnp.float32) for x in qkv)
        return (attend(*wide, **options) * (1 + faulty / 10)).astype(qkv[0].dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *given, cuda, **_: cuda(*given))
    half = [x.astype(np.float16) for x in QKV]
    options = {"token_mask": MASK, "window": 5, "scale": 0.6}
    with pytest.warns(match="cuDNN failed: its result is off") if faulty else nullcontext():
        y = vj.attention(*half, **options)
    np.testing.assert_allclose(y, reference(*half, **options), atol=4e-3)
    assert (LENGTH in calls) != faulty


def derivatives(qkv, **options):
    """A tangent, gradients, gradients under `vmap`, and a Hessian's product with a vector."""
    attend, qkv = functools.partial(vj.attention, **options), tuple(qkv)
    gradient = jax.grad(lambda *qkv: jnp.sum(jax.checkpoint(attend)(*qkv) ** 2) / 4, (0, 1, 2))
    results = jax.jvp(attend, qkv, qkv)[1], gradient(*qkv), jax.jvp(gradient, qkv, qkv)[1]
    return jax.tree.leaves((results, jax.vmap(gradient)(*(x[None] for x in qkv))))


def assert_same_derivatives(half, error, **options):
    both = (
        jax.jit(lambda x: derivatives(x, **options))(x) for x in (half, [*map(np.float32, half)])
    )
    for found, expected in zip(*both, strict=True):
        assert np.linalg.norm(np.float32(found) - expected) < error * np.linalg.norm(expected)


def test_the_path_through_cudnn_has_every_derivative(h100, monkeypatch):
    monkeypatch.setattr(cudnn, "_works", lambda *_: True)
    monkeypatch.setattr(cudnn, "_WAYS", [cudnn._on_xla] * 2)
    half = [x.astype(np.float16) for x in QKV]
    assert_same_derivatives(half, 4e-3, token_mask=MASK, window=5)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "window"), [(64, None), (96, 100), (128, None), (256, 100)])
def test_on_a_gpu_a_prompt_in_16_bits_equals_one_in_32(width, window):
    half = [normal(2, 300, n, width, seed=n).astype(jnp.bfloat16) for n in (8, 2, 2)]
    options = {"token_mask": normal(2, 300) > -1, "window": window}
    text = lowered_for_cuda(functools.partial(vj.attention, **options), *half)
    capability = cudnn.default_gpu().capability
    gradient = jax.grad(lambda *qkv: vj.attention(*qkv, **options).sum())
    on_cudnn = "cudnn" in text, "SoftmaxBackward" in lowered_for_cuda(gradient, *half)
    assert set(on_cudnn) == {capability >= (90 if width > 128 else 80)}
    expected = vj.attention(*map(np.float32, half), **options)
    np.testing.assert_allclose(np.float32(vj.attention(*half, **options)), expected, atol=0.04)
    assert_same_derivatives(half, 0.03, **options)


def test_a_full_cache_is_an_error_or_under_jit_nan():
    cache = vj.KVCache.empty(BATCH, 19, KV_HEADS, WIDTH, "float32")
    with pytest.raises(ValueError, match="would have 20 tokens, but the cache holds 19"):
        vj.attention(*QKV, cache)
    y, _ = jax.jit(vj.attention)(*QKV, cache)
    np.testing.assert_allclose(y[:, :19], reference(*QKV)[:, :19], **CLOSE)
    assert np.isnan(y[:, 19]).all()


def test_no_tokens_give_no_result():
    assert vj.attention(*(x[:, :0] for x in QKV)).shape == (BATCH, 0, HEADS, WIDTH)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": QKV[0][0]}, ValueError, r"q must be \[batch, length"),
        ({"q": QKV[0][:, :, :3]}, ValueError, "3 heads, which is no multiple of the 2"),
        ({"q": QKV[0][:, :1]}, ValueError, "earlier tokens go in a KVCache"),
        ({"v": QKV[2].astype("float16")}, TypeError, "one dtype"),
        ({"rope": ANGLES}, TypeError, "a pair"),
        ({"rope": [normal(LENGTH, WIDTH)] * 2}, ValueError, "only 4 pairs"),
        ({"rope": [normal(7, 4)] * 2}, ValueError, "rope's cos has shape"),
        ({"token_mask": MASK * 1}, TypeError, "booleans"),
        ({"k_norm": normal(HEADS, WIDTH)}, ValueError, r"k_norm has shape \(4, 8\)"),
        ({"sinks": normal(KV_HEADS)}, ValueError, "sinks has shape"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be finite and above 0"),
        ({"cache": QKV}, TypeError, "must be a KVCache"),
        ({"cache": vj.KVCache(*QKV[1:], MASK[:, 0])}, ValueError, "cache.keys has shape"),
        ({"cache": vj.KVCache(*np.int8(QKV[1:]), MASK[:, 0])}, ValueError, "needs scales"),
    ],
)
def test_bad_calls_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        vj.attention(**dict(zip("qkv", QKV, strict=True)) | change)
