"""Fine-tunes an nf4 language model with QLoRA, and prints its loss on text that it never trains on.

    python benchmarks/qlora_loss.py train.txt test.txt      # a few minutes on a CPU

Adapters of rank 8 on q and v take one window of the first file a step, with AdamW. The loss is the
mean over the first 8 windows of the second. The exit status is 1 unless it falls.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import optax
from flax import nnx

import viva_jax as vj


def loss(model, ids):
    return optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), ids[:, 1:]).mean()


@nnx.jit
def step(model, optimizer, ids):
    optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, ids))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=128, help="tokens in a window")
    args = parser.parse_args()
    tokenizer = vj.models.load_tokenizer(args.model)

    def windows(path, count):
        ids = tokenizer.encode(path.read_text(encoding="utf-8"))[: count * (args.length + 1)]
        return np.reshape(ids, (count, 1, args.length + 1))

    held_out, jitted = windows(args.test, 8), nnx.jit(loss)
    model = vj.models.load(args.model, "nf4", dtype="float32")
    model = vj.training.add_lora(model, 8, targets=["*q_proj", "*v_proj"], rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(2e-3), wrt=nnx.LoRAParam)
    before = np.mean([jitted(model, ids) for ids in held_out])
    print(f"held-out loss before: {before:.3f}", flush=True)
    for ids in windows(args.train, args.steps):
        step(model, optimizer, ids)
    after = np.mean([jitted(model, ids) for ids in held_out])
    print(f"held-out loss after {args.steps} steps: {after:.3f}")
    return int(not after < before)


if __name__ == "__main__":
    sys.exit(main())
