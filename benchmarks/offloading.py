"""Generates with half of a model's weights on the host, beside the time that the link needs.

    python -m benchmarks.offloading

The model has Llama-3-70B's shape, in int4 with an int8 head. It needs 45 GB on a GPU, and 25 GB
of host memory. `--toy` tries it on any device.
"""

import argparse
import dataclasses
import functools
import time
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

import viva_jax as vj
from benchmarks.generate import LLAMA_3_8B, TOY, recipe_of, weight
from viva_jax.kernels.tuning import timing
from viva_jax.streaming.weights import fetch, to_host
from viva_jax.weights.leaves import tree_bytes

LLAMA_3_70B = dataclasses.replace(
    LLAMA_3_8B,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
)
NEW_TOKENS = 5


class Tensors(Mapping):
    """Puts each tensor on the device when it is asked for, as a checkpoint does."""

    def __init__(self, config):
        self.shapes, self._made = config.tensor_shapes(), {}
        for name, shape in self.shapes.items():
            if (key := (shape, recipe_of(name, "int4"))) not in self._made:
                self._made[key] = to_host(weight(*key))
                weight.cache_clear()

    def on_host(self, name):
        return self._made[self.shapes[name], recipe_of(name, "int4")]

    def __getitem__(self, name):
        return fetch(self.on_host(name))

    def __contains__(self, name):
        return name in self.shapes

    def __iter__(self):
        return iter(self.shapes)

    def __len__(self):
        return len(self.shapes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--toy", action="store_true")
    toy = parser.parse_args().toy
    config = dataclasses.replace(LLAMA_3_70B, **(TOY | {"num_hidden_layers": 8} if toy else {}))
    device, tensors = jax.devices()[0], Tensors(config)
    half = sum(tree_bytes(tensors.on_host(name)) for name in tensors) // 2
    prompt = np.random.default_rng(0).integers(0, config.vocab_size, 16)
    build = functools.partial(vj.models.Decoder, config, tensors, dtype="bfloat16")
    generate = functools.partial(vj.models.generate, prompts=prompt, max_new_tokens=NEW_TOKENS)
    model = build(memory_budget=half)
    tokens = generate(model)
    print(f"{device.device_kind}, JAX {jax.__version__}, a budget of {half / 1e9:.2f} GB")
    print(f"{model.nbytes / 1e9:.2f} GB stay, and {model.host_nbytes / 1e9:.2f} GB travel")
    if stats := device.memory_stats():
        print(
            f"The device held at most {stats['peak_bytes_in_use'] / 1e9:.2f} GB, loading included"
        )

    def token_seconds():
        arrivals = []
        generate(model, on_tokens=lambda *_: arrivals.append(time.perf_counter()))
        return (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1)

    piece = to_host(jnp.ones(half // 16, jnp.uint8))

    def link_seconds():
        start = time.perf_counter()
        fetch(piece).block_until_ready()
        return 16 * (time.perf_counter() - start)

    link_seconds()
    ours, link = timing.in_turns({0: token_seconds, 1: link_seconds}).values()
    print(f"A token takes {ours:.3f} s: {ours / link:.2f} times the link's time for the other half")
    print(f"The link moves {half / link / 1e9:.1f} GB/s", flush=True)
    model = None
    print(
        "The resident model gives", "the same" if generate(build()) == tokens else "other", tokens
    )


if __name__ == "__main__":
    main()
