"""Times a QLoRA step against a LoRA step over bfloat16 weights, in turns in one process.

    python benchmarks/lora.py                  # a GPU with 16 GB free
    python benchmarks/lora.py --tokens 1024 --recipes nf4 int8+2:4
    python benchmarks/lora.py --toy            # tiny shapes on any device; the times mean nothing

The model is a few blocks of Llama 3 8B's shape with random weights. Its vocabulary is small, so
that the dense head does not dilute the ratio. Every linear layer of a block has an adapter of rank
16, and a step is the forward pass, the backward pass and AdamW. "Scratch" is what the compiled
step needs beside its arguments. The exit status is 1 if a step takes over 1.25 times as long.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import viva_jax as vj

TARGET = 1.25
OPTIMIZER = optax.adamw(1e-3)


def random_decoder(blocks, shrink):
    config = vj.models.Config(
        vocab_size=1024,
        hidden_size=4096 // shrink,
        intermediate_size=14336 // shrink,
        num_hidden_layers=blocks,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128 // shrink,
    )

    def draw(seed, shape):
        if len(shape) == 1:
            return jnp.ones(shape, jnp.bfloat16)
        return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) * shape[0] ** -0.5

    shapes = config.tensor_shapes().items()
    tensors = {name: draw(seed, shape) for seed, (name, shape) in enumerate(shapes)}
    return vj.models.Decoder(config, tensors, dtype=jnp.bfloat16)


class Trainer:
    def __init__(self, model, ids):
        model = vj.training.add_lora(model, 16, targets="*_proj", rngs=nnx.Rngs(0))
        graph, adapters, self.frozen = nnx.split(model, nnx.LoRAParam, ...)

        def loss(adapters, frozen):
            logits = nnx.merge(graph, adapters, frozen)(ids)[:, :-1]
            return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

        def step(state, frozen):
            value, grads = jax.value_and_grad(loss)(state[0], frozen)
            updates, moments = OPTIMIZER.update(grads, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), value

        self.state, self.losses = (adapters, OPTIMIZER.init(adapters)), []
        self.lowered = jax.jit(step).lower(self.state, self.frozen)

    def seconds(self, program, steps=4):
        start = time.perf_counter()
        for _ in range(steps):
            self.state, loss = program(self.state, self.frozen)
            self.losses.append(loss)
        jax.block_until_ready(self.state)
        return (time.perf_counter() - start) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["nf4", "int4"])
    parser.add_argument("--tokens", type=int, default=4096, help="a step's, in rows of 512")
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--toy", action="store_true", help="tiny shapes")
    args = parser.parse_args()
    print(jax.devices()[0].device_kind, "JAX", jax.__version__)
    dense = random_decoder(*((1, 32) if args.toy else (args.blocks, 1)))
    shape = (2, 8) if args.toy else (max(1, args.tokens // 512), min(args.tokens, 512))
    ids = jax.random.randint(jax.random.key(0), shape, 0, dense.config.vocab_size)
    names = ["bfloat16", *args.recipes]
    models = [dense, *(vj.nn.compress(dense, {"*_proj": recipe}) for recipe in args.recipes)]
    trainers = [Trainer(model, ids) for model in models]
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda trainer: trainer.lowered.compile(), trainers))
    turns = [[t.seconds(p) for t, p in zip(trainers, programs, strict=True)] for _ in range(6)]
    medians = [statistics.median(times[1:]) for times in zip(*turns, strict=True)]
    for name, model, trainer, program, seconds in zip(
        names, models, trainers, programs, medians, strict=True
    ):
        first, last = float(trainer.losses[0]), float(trainer.losses[-1])
        print(
            f"{name:>9}, {ids.size} tokens: {seconds * 1e3:7.2f} ms, {seconds / medians[0]:.3f} x; "
            f"weights {model.nbytes / 1e6:,.0f} MB, "
            f"scratch {program.memory_analysis().temp_size_in_bytes / 1e6:,.0f} MB; "
            f"loss {first:.3f} to {last:.3f}"
        )
        if not last < first:
            sys.exit(f"{name}: the loss did not fall")
    return int(not args.toy and max(medians) > TARGET * medians[0])


if __name__ == "__main__":
    sys.exit(main())
