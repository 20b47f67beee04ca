"""Tokens a second at batch 1, for a decoder of Llama-3-8B's shape with random weights.

Each model continues a prompt of 512 tokens through `vj.models.generate`, in turns, and the clock
runs over decoding alone. Compressed models have an int8 head. It needs 26 GB on the GPU, and
exits with 1 if a speedup is short of its target. `--toy` tries it on any device.
"""

import argparse
import dataclasses
import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import viva_jax as vj

LLAMA_3_8B = vj.models.Config(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    rope_theta=500000.0,
)
QWEN3_30B = vj.models.Config.from_dict(
    {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"intermediate_size": 6144, "norm_topk_prob": True}
)
TOY = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
TARGETS = {"int4": 2.0, "int4+2:4": 2.2}
CONTEXT, NEW_TOKENS, ROUNDS = 512, 129, 5


@functools.cache
def weight(shape, recipe):
    """One weight for each shape, so that little is compiled; layers get copies of it."""
    if recipe is not None:
        return vj.compress(weight(shape, None), recipe)
    if len(shape) == 1:
        return jnp.ones(shape, jnp.bfloat16)
    return 0.02 * jax.random.normal(jax.random.key(shape[0] + shape[1]), shape, jnp.bfloat16)


def recipe_of(name, recipe):
    if name == "lm_head.weight":
        return recipe and "int8"
    return recipe if name.endswith("_proj.weight") else None


def build(config, recipe):
    tensors = {}
    for name, shape in config.tensor_shapes().items():
        tensors[name] = weight(shape, recipe_of(name, recipe))
        if name.startswith("model.layers."):
            tensors[name] = jax.tree.map(jnp.copy, tensors[name])
    return vj.models.Decoder(config, tensors, dtype="bfloat16")


def seconds_a_token(model, prompt):
    arrivals = []
    tokens = vj.models.generate(
        model,
        prompt,
        max_new_tokens=NEW_TOKENS,
        on_tokens=lambda _, new: arrivals.append((time.perf_counter(), len(new))),
    )
    assert len(tokens) == NEW_TOKENS
    # The first arrival ends the prefill, and the second may have waited for compilation.
    return (arrivals[-1][0] - arrivals[1][0]) / sum(count for _, count in arrivals[2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny model, and no targets")
    parser.add_argument("--layers", type=int, help="fewer layers, to compile sooner; no targets")
    args = parser.parse_args()
    config = dataclasses.replace(LLAMA_3_8B, **(TOY if args.toy else {}))
    config = dataclasses.replace(config, num_hidden_layers=args.layers or config.num_hidden_layers)
    prompt = np.random.default_rng(0).integers(0, config.vocab_size, CONTEXT)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)

    models = {}
    for recipe in (None, *TARGETS):
        start = time.perf_counter()
        model = models[recipe or "bfloat16"] = build(config, recipe)
        built = time.perf_counter()
        seconds_a_token(model, prompt)
        backend = vj.explain((1, config.hidden_size), model.blocks[0].mlp.up_proj.kernel[...])
        print(
            f"{recipe or 'bfloat16'}: built in {built - start:.0f} s, first run "
            f"{time.perf_counter() - built:.0f} s, on {backend.backend}",
            flush=True,
        )
    rounds = [[seconds_a_token(m, prompt) for m in models.values()] for _ in range(ROUNDS)]
    medians = dict(zip(models, map(statistics.median, zip(*rounds, strict=True)), strict=True))

    missed = False
    for name, seconds in medians.items():
        speedup = medians["bfloat16"] / seconds
        short = config == LLAMA_3_8B and speedup < TARGETS.get(name, 0)
        missed |= short
        print(
            f"{name:9} {models[name].nbytes / 1e9:6.2f} GB {seconds * 1e3:7.3f} ms a token "
            f"{1 / seconds:7.1f} tokens/s {speedup:5.2f}x"
            + (f"  short of {TARGETS[name]}x" if short else "")
        )
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
