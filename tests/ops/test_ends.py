"""`norm=` and `residual=`, against the same steps written out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from tests.ops.cases import assert_close, normal, with_input_transforms
from viva_jax.kernels.api import Verdict
from viva_jax.ops import backends
from viva_jax.ops.xla import reference

W = normal(0, 64, 16, scale=0.1)
GIVEN = {
    "x": normal(1, 2, 3, 64, scale=5),
    "bias": normal(2, 16),
    "norm": normal(3, 64),
    "residual": normal(4, 2, 3, 16),
}


def written_out(w, x, bias, norm, residual, activation=None, gated=False):
    h, w = x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * norm, vj.decompress(w, "float32")
    y = (activation or (lambda y: y))(h @ w + bias)
    return residual + (y * (h @ w) if gated else y)


def fused(w, x, activation=None, gated=False, **given):
    layer = functools.partial(vj.gated_linear, x, w) if gated else functools.partial(vj.linear, x)
    return layer(w, activation=activation, norm_eps=0.5, **given)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (None, {}),
        ("int4", {"activation": jax.nn.silu, "gated": True}),
        ("int4", {"activation": jnp.tanh}),
        ("transformed", {"activation": jax.nn.relu, "gated": True}),
    ],
)
def test_values_and_derivatives(recipe, options):
    w = W if recipe is None else vj.quantize(W, "int4", group_size=32)
    w = with_input_transforms(w) if recipe == "transformed" else w

    def results(function):
        def of(given):
            return function(**{"w": w} | GIVEN | given, **options)

        parts = [GIVEN, {"residual": GIVEN["residual"]}, {"w": w} if recipe is None else {}]
        pulled = [
            jax.grad(lambda given: (of(given) * normal(5, 2, 3, 16)).sum())(part) for part in parts
        ]
        return of({}), pulled, jax.jvp(of, *[({"norm": GIVEN["norm"]},)] * 2)

    jax.tree.map(assert_close, *(jax.jit(lambda f=f: results(f))() for f in (fused, written_out)))


def test_vmap_over_any_of_the_operands():
    w = vj.quantize(W, "int8")

    def results(function):
        def over(*names):
            batch = {name: jnp.stack([GIVEN[name], 1 - GIVEN[name]]) for name in names}
            return jax.vmap(lambda some: function(w, **GIVEN | some))(batch)

        return [*map(over, GIVEN), over("x", "residual"), over(*GIVEN)]

    jax.tree.map(assert_close, *(jax.jit(lambda f=f: results(f))() for f in (fused, written_out)))


@pytest.mark.parametrize("fuses", [(), ("norm",), ("norm", "residual")])
def test_a_backend_gets_the_ends_that_it_fuses(kernel, monkeypatch, fuses):
    seen, w = [], vj.quantize(W, "int8")

    def matmul(given, options):
        seen.append(tuple(n for n in ("norm", "residual") if getattr(given, n) is not None))
        return reference.matmul(given, options)

    backend = backends.Backend(None, lambda *_: Verdict(True, ""), matmul, lambda *_: fuses)
    monkeypatch.setitem(backends.BACKENDS, "pallas", backend)
    assert_close(fused(w, **GIVEN, backend="pallas"), written_out(w, **GIVEN))
    assert seen == [fuses if jax.device_count() == 1 else ()]


def test_the_norm_precedes_a_narrow_compute_dtype_and_a_wide_residual_widens_the_result():
    x, ones = np.full((1, 64), 1e6, np.float32), np.ones(64, np.float32)
    y = vj.linear(x, np.eye(64, dtype=np.float32), norm=ones, compute_dtype="float16")
    np.testing.assert_array_equal(y, 1)
    y = vj.linear(y.astype("bfloat16"), jnp.eye(64, dtype="bfloat16"), residual=ones * 1e4)
    np.testing.assert_array_equal(y, np.full((1, 64), 10001, np.float32), strict=True)


def test_a_weight_with_several_input_and_output_axes():
    w = vj.quantize(W.reshape(2, 32, 4, 4), "int8", in_axis=(0, 1), out_axis=(2, 3))
    shapes = {"x": (2, 3, 2, 32), "bias": (4, 4), "norm": (2, 32), "residual": (2, 3, 4, 4)}
    y = fused(w, **{name: GIVEN[name].reshape(shape) for name, shape in shapes.items()})
    assert_close(y.reshape(2, 3, 16), written_out(vj.decompress(w).reshape(W.shape), **GIVEN))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"norm": GIVEN["bias"]}, ValueError, r"norm has shape \(16,\), .* needs \(64,\)"),
        ({"norm": True}, TypeError, "norm"),
        ({"norm_eps": -1}, ValueError, "norm_eps"),
        ({"residual": GIVEN["x"]}, ValueError, r"residual has shape .* has \(2, 3, 16\)"),
        ({"residual": np.ones(16, int)}, TypeError, "residual"),
    ],
)
def test_bad_ends_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        vj.linear(GIVEN["x"], W, **options)


@pytest.mark.parametrize(("tokens", "fused"), [(1, True), (12, False)])
def test_the_gpu_kernel_does_the_ends_of_few_tokens_itself(simulated, tokens, fused):
    random = np.random.default_rng(0)
    x, gain, residual, w = (
        random.standard_normal(shape).astype(np.float16)
        for shape in ((tokens, 256), (256,), (tokens, 64), (256, 64))
    )
    w = vj.quantize(w / 16, "int4")

    def layer(backend):
        return vj.linear(x, w, norm=gain, norm_eps=0.5, residual=residual, backend=backend)

    np.testing.assert_allclose(layer("pallas"), layer("xla"), atol=8e-3)
    assert simulated == ["viva_jax_sm80"]
    assert ("rsqrt" not in jax.jit(lambda: layer("pallas")).lower().as_text()) == fused


@pytest.mark.parametrize(("tokens", "passes"), [(2, []), (12, ["viva_jax_tokens"])])
def test_the_gpu_kernel_rounds_few_tokens_itself(simulated, tokens, passes):
    x = (normal(0, tokens, 256) * np.arange(1, tokens + 1)[:, None]).astype(np.float16)
    w = vj.quantize(
        normal(1, 256, 64, scale=1 / 64).astype(np.float16), "int4", input_format="int8"
    )
    ours, answer = (vj.linear(x, w, backend=backend) for backend in ("pallas", "xla"))
    np.testing.assert_allclose(ours, answer, atol=2e-3 * float(abs(answer).max()))
    assert simulated == [*passes, "viva_jax_sm80"]


def test_tokens_that_the_gemm_rounds_may_be_zero_tiny_or_not_finite(simulated):
    x = normal(0, 4, 256) * np.float32([[0], [1e-30], [1], [1]])
    x[3, 5] = np.inf
    w = vj.quantize(jnp.asarray(normal(1, 256, 64), "bfloat16"), "int4", input_format="fp8")
    x = jnp.asarray(x, "bfloat16")
    ours, answer = (np.float64(vj.linear(x, w, backend=name)) for name in ("pallas", "xla"))
    assert simulated == ["viva_jax_sm80"] and not ours[0].any() and np.isnan(ours[3]).all()
    assert (abs(ours - answer)[1:3] <= 2**-7 * abs(answer[1:3]).max(1, keepdims=True)).all()
