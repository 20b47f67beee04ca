"""The NNX variable that holds a compressed weight."""

from typing import Any

import jax
from flax import nnx

from viva_jax.weights.weight import CompressedWeight


class WholeValue:
    """Lets `variable[...]` read and write a value that is not an array."""

    def __getitem__(self: Any, key: Any) -> Any:
        return self.get_value() if key is ... else self.get_value(index=key)

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        if key is ...:
            self.set_value(value)
        else:
            self.set_value(value, index=key)


class Compressed(WholeValue, nnx.Variable):
    """Holds a `CompressedWeight`, which `variable[...]` returns.

    It is not an `nnx.Param`, so `nnx.grad` and optimizers pass it by. Sharding annotations
    describe the axes of the dense array that it stands for.
    """


def holding(weight: CompressedWeight | jax.Array, like: nnx.Variable) -> nnx.Variable:
    """A new variable for `weight`, with the annotations of `like`."""
    if isinstance(weight, CompressedWeight):
        return Compressed.from_metadata(weight, like.get_metadata())
    kind = nnx.Param if isinstance(like, Compressed) else type(like)
    return kind.from_metadata(weight, like.get_metadata())
