"""A prompt's attention on cuDNN's flash kernel, through `jax.nn.dot_product_attention`."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from viva_jax.kernels.api import can_run, default_gpu, run_check
from viva_jax.ops.attention import xla
from viva_jax.ops.attention.cache import Slots
from viva_jax.ops.attention.operands import Operands, Options
from viva_jax.ops.rules import twins
from viva_jax.ops.rules.sharding import has_mesh
from viva_jax.ops.trials import mismatch, passed
from viva_jax.weights.parts import pad_to

# Fewer tokens have so few scores that a plan of cuDNN's is not worth its time to build.
FEWEST_TOKENS = 128
_TRIAL_TOKENS, _TRIAL_WINDOW = 259, 70
# Two threads that record cuDNN's launches at once can fail, and a trial's verdict is kept.
_ONE_TRIAL = threading.Lock()


def takes(given: Operands, options: Options) -> bool:
    """Whether cuDNN runs this attention among fresh tokens, on the default device."""
    gpu, (_, length, heads, width) = default_gpu(), given.q.shape
    return (
        gpu is not None
        and gpu.capability >= 80
        and given.q.dtype in (jnp.bfloat16, jnp.float16)
        and width % 8 == 0
        and width <= (256 if gpu.capability >= 90 else 128)
        and length >= FEWEST_TOKENS
        and given.sinks is options.soft_cap is None
        and not has_mesh(given)  # JAX's rule for it refuses some splits, which XLA may choose
        and _works(
            given.q.dtype, width, heads // given.k.shape[2], _window(options, length) is None
        )
    )


def causal(
    q: jax.Array, new: Slots, positions: jax.Array, options: Options, padded: bool, sinks: None
) -> jax.Array:
    """As `xla.causal`. JAX has no forward-mode rule for cuDNN, so tangents are computed by XLA."""
    attend = _by_platform(*(functools.partial(f, options=options, padded=padded) for f in _WAYS))

    @attend.defjvp
    def derivative(arrays: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        dy = twins.linear(_tangent, _gradients, arrays, tangents[:2], (options, padded))
        return attend(*arrays), dy

    return attend(q, new, positions)


def _by_platform(flash: Callable[..., Any], plain: Callable[..., Any]) -> Any:
    """`flash` in a program for a GPU, and elsewhere `plain`, whose derivatives it has."""
    either = functools.partial(lax.platform_dependent, cuda=flash, default=plain)
    function = jax.custom_jvp(jax.custom_batching.sequential_vmap(either))
    function.defjvp(functools.partial(jax.jvp, plain))
    return function


def _tangent(operands: Any, settings: tuple[Options, bool]) -> jax.Array:
    (q, new, positions), tangents = operands
    return jax.jvp(lambda q, new: _on_xla(q, new, positions, *settings), (q, new), tangents)[1]


def _gradients(operands: Any, settings: tuple[Options, bool]) -> Any:
    """Those of q, k and v. The forward pass runs again, which spares keeping its softmax's sums."""
    q = operands[0][0]
    flash, plain = (functools.partial(_pullback, way, settings=settings) for way in _WAYS)
    works = _works(q.dtype, q.shape[4], q.shape[2], _window(settings[0], q.shape[3]) is None, True)
    return (_by_platform(flash, plain) if works else plain)(operands)


def _pullback(way: Callable[..., jax.Array], operands: Any, settings: tuple[Options, bool]) -> Any:
    (q, new, positions), dy = operands
    return jax.vjp(lambda *qkv: way(*qkv, positions, *settings), q, new)[1](dy)


def _on_xla(
    q: jax.Array, new: Slots, positions: jax.Array, options: Options, padded: bool
) -> jax.Array:
    return xla.causal(q, new, positions, options, padded, None).astype(q.dtype)


def _flash(
    q: jax.Array, new: Slots, positions: jax.Array, options: Options, padded: bool
) -> jax.Array:
    heads = [x.swapaxes(1, 2) for x in (lax.collapse(q, 1, 3), new.keys, new.values)]
    take = jax.vmap(lambda row, places: row.at[places].get(mode="promise_in_bounds"))
    if padded:  # at the end of its row, no token sees padding
        order = jnp.argsort(positions < 0, stable=True)
        heads = [take(x, order) for x in heads]
    length, window = q.shape[3], _window(options, q.shape[3])
    # JAX refuses the backward pass an odd length.
    y = jax.nn.dot_product_attention(
        *(pad_to(x, 1, 2) for x in heads),
        scale=options.scale,
        is_causal=True,
        local_window_size=None if window is None else (window - 1, 0),
        implementation="cudnn",
    )[:, :length]
    if padded:
        y = jnp.where(positions[..., None, None] < 0, 0, take(y, jnp.maximum(positions, 0)))
    return y.swapaxes(1, 2).reshape(q.shape)


_WAYS = _flash, _on_xla


def _window(options: Options, length: int) -> int | None:
    return None if options.window is None or options.window >= length else options.window


@functools.cache
def _works(dtype: np.dtype, width: int, group: int, whole: bool, backward: bool = False) -> bool:
    """Tries a small problem of this kind, as what cuDNN takes also depends on its version."""
    if not can_run():
        return True

    def check() -> str | None:
        rng, shape = np.random.default_rng(0), (2, 2, _TRIAL_TOKENS, width)
        k, v = rng.standard_normal((2, *shape)).astype(dtype)
        q, dy = rng.standard_normal((2, 2, 2, group, *shape[2:])).astype(dtype)
        options = Options(width**-0.5, None if whole else _TRIAL_WINDOW)
        both = _both(q, Slots(k, v), dy if backward else None, options)
        pairs = zip(*map(jax.tree.leaves, both), strict=True)
        found = (mismatch("gradient" if backward else "result", *pair) for pair in pairs)
        return next(filter(None, found), None)

    with _ONE_TRIAL:
        return passed("cuDNN", run_check(check))


@functools.partial(jax.jit, static_argnums=3)
def _both(q: jax.Array, new: Slots, dy: jax.Array | None, options: Options) -> list[Any]:
    """The results of both ways; with `dy`, their gradients."""
    arrays = q, new, jnp.arange(q.shape[3], dtype=jnp.int32)[None]
    if dy is None:
        return [way(*arrays, options, False) for way in _WAYS]
    return [_pullback(way, (arrays, dy), (options, False)) for way in _WAYS]
