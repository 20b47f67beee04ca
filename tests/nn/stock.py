"""Models made of Flax's own layers, and their inputs."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

IDS = np.arange(10).reshape(2, 5)
X = np.random.default_rng(0).normal(size=(2, 3, 64)).astype(np.float32)
EXACT = {"compute_dtype": jnp.float32}


def normal(key, shape, dtype):
    """Costs no compilation, unlike JAX's own initializers."""
    seed = np.asarray(jax.random.key_data(key))
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / 8, dtype)


def options(seed=0):
    return {"kernel_init": normal, "bias_init": normal, "rngs": nnx.Rngs(seed)}


class Block(nnx.Module):
    def __init__(self, seed):
        self.norm = nnx.LayerNorm(64, rngs=nnx.Rngs(0))
        self.attention = nnx.MultiHeadAttention(4, 64, decode=False, **options(seed))
        self.up = nnx.Linear(64, 64, **options(seed + 10))
        self.down = nnx.Einsum("...f,df->...d", (64, 64), (64,), **options(seed + 20))

    def __call__(self, x):
        x += self.attention(self.norm(x))
        return x + self.down(nnx.gelu(self.up(x)))


class Transformer(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(64, 64, embedding_init=normal, rngs=nnx.Rngs(9))
        self.blocks = jax.tree.map(lambda *leaves: jnp.stack(leaves), Block(0), Block(1))

    def __call__(self, ids):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def run(x, block):
            return block(x)

        return self.embed.attend(run(self.embed(ids), self.blocks))


class Holder(nnx.Module):
    def __init__(self, **children):
        for name, child in children.items():
            setattr(self, name, child)


@nnx.jit
def call(model, x):
    return model(x)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
