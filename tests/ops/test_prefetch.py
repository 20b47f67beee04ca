"""`prefetch=`, which changes what a kernel asks the L2 cache for, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from tests.ops.cases import normal
from viva_jax.kernels.prefetch import arrays_of, spans_of
from viva_jax.kernels.ptx import memory

X = normal(0, 1, 256).astype(np.float16)


def packed(*shape):
    return vj.quantize(normal(1, *shape, scale=0.1).astype(np.float16), "int4")


def test_the_kernel_asks_for_a_compressed_weight_under_any_transformation(simulated, monkeypatch):
    w, following, asked = packed(256, 64), packed(256, 128), []
    monkeypatch.setattr(memory, "prefetch", lambda *given: asked.append(given))

    def results(prefetch):
        def layer(x):
            return vj.linear(x, w, prefetch=prefetch, backend="pallas")

        return layer(X), jax.vmap(layer)(X[None]), jax.jvp(layer, (X,), (X,))

    plain = results(vj.decompress(following))
    assert not asked
    jax.tree.map(np.testing.assert_array_equal, results((following, following)), plain)
    assert bool(asked) == (jax.device_count() == 1)


def test_four_megabytes_are_shared_among_the_leaves_and_the_experts_in_use():
    def fetched(shape, experts, row_tiles):
        w = jax.eval_shape(lambda: vj.quantize(jnp.zeros(shape, "bfloat16"), "int4"))
        sizes = [a.size * a.dtype.itemsize for a in arrays_of([w]).values()]
        spans = spans_of([w], experts, row_tiles)
        return [span.pieces * 4 for span in spans], [
            size // span.stride if span.stride else None
            for span, size in zip(spans, sizes, strict=True)
        ]

    assert fetched((4096, 4096), None, 1) == ([3968, 124], [None, None])  # KiB
    assert fetched((4096, 4096), 128, 8) == ([3968, 124], [None, None])
    assert fetched((128, 768, 2048), 128, 8) == ([496, 12], [128, 128])
    assert fetched((512, 512), None, 1) == ([128, 4], [None, None])


def test_anything_but_weights_is_refused():
    with pytest.raises(TypeError, match="prefetch must be a weight"):
        vj.linear(X, np.ones((256, 8), np.float16), prefetch=True)
