"""Trains a small network into 2:4 and into int4, and compares its accuracy with the dense one's.

    python benchmarks/digits.py             # about a minute on a CPU
    python benchmarks/digits.py --seeds 1

The data are scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI, CC BY 4.0).
Five-fold cross-validation tests each once per seed. The network is 64-32-16-16-10 with ReLU. It is
trained for 400 steps of full-batch AdamW, and every method then takes 400 more from there, as does
the dense one. Every accuracy is that of the model that `vj.nn.compress` deploys. The exit status is
1 if a trained model ends a point or more below the dense one.
"""

import argparse
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import viva_jax as vj

STEPS, FOLDS, SIZES = 400, 5, (64, 32, 16, 16, 10)
IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = (IMAGES / 16).astype(np.float32)


def adamw(rate=0.03):
    return optax.adamw(optax.cosine_decay_schedule(rate, STEPS), weight_decay=0.1)


def deploy(model, recipe):
    return vj.nn.compress(model, recipe, compute_dtype=jnp.float32)


def aware(model):
    return vj.training.quantization_aware(model, "int4", compute_dtype=jnp.float32)


# Each takes the trained dense model, and a function that trains a model with an optimizer.
METHODS = {
    "dense": lambda m, train: train(m, adamw()),
    "2:4, untrained": lambda m, train: deploy(m, "2:4"),
    "2:4, fixed_mask": lambda m, train: deploy(train(m, vj.training.fixed_mask(adamw())), "2:4"),
    "2:4, sr_ste": lambda m, train: deploy(train(m, vj.training.sr_ste(adamw())), "2:4"),
    "2:4, gradual_pruning": lambda m, train: deploy(
        train(m, vj.training.gradual_pruning(adamw(), STEPS // 2)), "2:4"
    ),
    "int4, untrained": lambda m, train: deploy(m, "int4"),
    "int4, quantization_aware": lambda m, train: deploy(train(aware(m), adamw(0.01)), "int4"),
}


def network(rng):
    def init(key, shape, dtype):
        return jnp.asarray(rng.normal(size=shape) * shape[0] ** -0.5, dtype)

    linears = (
        nnx.Linear(*n, kernel_init=init, rngs=nnx.Rngs(0)) for n in itertools.pairwise(SIZES)
    )
    return nnx.Sequential(*[part for layer in linears for part in (layer, nnx.relu)][:-1])


def accuracies(names, seeds):
    """The percentage of held-out digits that each of these methods gets right."""

    @jax.jit
    def correct(model, held_out):
        def train(model, optimizer):
            graph, params = nnx.split(model)

            def loss(params):
                logits = nnx.merge(graph, params)(IMAGES)
                losses = optax.softmax_cross_entropy_with_integer_labels(logits, LABELS)
                return losses.mean(where=~held_out)

            def step(_, carry):
                updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
                return optax.apply_updates(carry[0], updates), state

            params, _ = jax.lax.fori_loop(0, STEPS, step, (params, optimizer.init(params)))
            return nnx.merge(graph, params)

        dense = train(model, adamw())
        guesses = (METHODS[name](dense, train)(IMAGES).argmax(-1) for name in names)
        return [jnp.sum(guess == LABELS, where=held_out) for guess in guesses]

    counts = []
    for rng in map(np.random.default_rng, seeds):
        folds = rng.permutation(len(IMAGES)) % FOLDS
        counts += [correct(network(rng), folds == fold) for fold in range(FOLDS)]
    return dict(zip(names, 100 * np.sum(counts, 0) / (len(IMAGES) * len(seeds)), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="how many times to cross-validate")
    found = accuracies(list(METHODS), range(1, parser.parse_args().seeds + 1))
    for name, accuracy in found.items():
        print(f"{name:<26}{accuracy:6.2f}%  {accuracy - found['dense']:+6.2f}")
    return int(any(a <= found["dense"] - 1 for n, a in found.items() if "untrained" not in n))


if __name__ == "__main__":
    sys.exit(main())
