"""What a routing kernel is asked to do, and what it gives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

MOST_SLOTS = 256
_MOST_TOKENS, _MOST_EXPERTS, _MOST_ROW_BYTES = 32, 512, 2**15


class RoutingProblem(NamedTuple):
    """`x` is `[tokens, width]` of `dtype`. A *slot* is one choice of one token.

    Attributes:
        top_k: As in `vj.moe`, and so is `normalize`.
        scoring: Whether the kernel finds the scores itself, from a plain router of `dtype`.
        bias_dtype: That of the router's bias, if it then adds one.
        norm_dtype: That of the gain, if it first normalizes `x`.
    """

    tokens: int
    width: int
    dtype: str
    experts: int
    top_k: int
    normalize: bool
    scoring: bool = False
    bias_dtype: str | None = None
    norm_dtype: str | None = None
    norm_eps: float = 1e-6

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k

    @property
    def row_bytes(self) -> int:
        return self.width * jnp.dtype(self.dtype).itemsize

    @property
    def is_supported(self) -> bool:
        return (
            0 < self.tokens <= _MOST_TOKENS
            and self.top_k <= 32
            and self.slots <= MOST_SLOTS
            and self.experts <= _MOST_EXPERTS
            and 0 < self.row_bytes <= _MOST_ROW_BYTES
            and self.row_bytes % 16 == 0
        )

    @property
    def outputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The sorted rows, the sizes of their runs, and each slot's weight and row."""
        return {
            "rows": jax.ShapeDtypeStruct((self.slots, self.width), self.dtype),
            "sizes": jax.ShapeDtypeStruct((self.experts,), jnp.int32),
            "weights": jax.ShapeDtypeStruct((self.tokens, self.top_k), jnp.float32),
            "positions": jax.ShapeDtypeStruct((self.tokens, self.top_k), jnp.int32),
        }
