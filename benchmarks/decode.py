"""Times the parts of a decode step, and whole steps and prompts beside what the memory allows.

    python -m benchmarks.decode attention experts model mixture start

The model has Llama-3-8B's shape, in int4 with an int8 head, and the experts and the mixture that of
Qwen3-30B-A3B. It needs 30 GB on a GPU. `--toy` tries it on any device.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import viva_jax as vj
from benchmarks.generate import LLAMA_3_8B, QWEN3_30B, TOY, build, seconds_a_token
from viva_jax.cache import CACHE_VARIABLE, keep_programs
from viva_jax.kernels.tuning import timing
from viva_jax.ops.attention import operands, xla
from viva_jax.weights.leaves import tree_bytes

SIZES = ((1, 512), (1, 8192), (32, 2048))  # batch and context
BYTES_A_SECOND = 3.07e12  # the most that has been read on an H100
NEW_TOKENS, STEPS = 65, 8


def normal(*shape):
    return jax.random.normal(jax.random.key(sum(shape)), shape, jnp.bfloat16)


def chained(step, x, state, count):
    """A timer for `x, state = step(x, state)`, over copies of the state, updated in place."""

    def through(carry, _):
        x, states = carry
        updated = []
        for state in states:
            x, state = step(x, state)
            updated.append(state)
        return (x, updated), None

    program = jax.jit(lambda c: jax.lax.scan(through, c, length=STEPS)[0], donate_argnums=0)
    carry = program((jnp.copy(x), [timing.copy_of(state) for _ in range(count)]))

    def microseconds():
        nonlocal carry
        jax.block_until_ready(carry)
        start = time.perf_counter()
        for _ in range(STEPS):
            carry = program(carry)
        jax.block_until_ready(carry)
        return 1e6 * (time.perf_counter() - start) / (STEPS**2 * count)

    return microseconds


def attention(config, sizes):
    """Ours also rotates and appends, and cuDNN does neither."""
    heads, width = config.num_key_value_heads, config.head_dim
    for batch, context in sizes:
        q, new = normal(batch, 1, config.num_attention_heads, width), normal(batch, 1, heads, width)
        rope = [normal(batch, 1, width // 2).astype(jnp.float32)] * 2
        old = normal(batch, context, heads, width)
        count = timing.copy_count(2 * old.nbytes, batch)

        def ours(qkv, state, on_xla=False, rope=rope):
            cache, _ = state  # which also carries the result, so that XLA cannot drop it
            given = jnp.split(qkv, [qkv.shape[2] - 2 * heads, qkv.shape[2] - heads], axis=2)
            if on_xla:
                options = operands.Options(width**-0.5)
                y, after = xla.step(operands.Operands(*given, cache, None, *rope), options)
            else:
                y, after = vj.attention(*given, cache, rope=rope)
            return qkv, (after._replace(lengths=cache.lengths), y)

        def cudnn(q, cache):
            way = "cudnn" if jax.default_backend() == "gpu" else None
            return jax.nn.dot_product_attention(q, *cache, implementation=way), cache

        def filled(format, batch=batch, context=context, old=old):
            empty = vj.KVCache.empty(batch, context, heads, width, format=format)
            return vj.attention(*[old[:, 1:]] * 3, empty, fresh=True)[1]

        ways = {"ours": (ours, filled(None)), "ours in fp8": (ours, filled("fp8"))}
        ways["XLA"] = functools.partial(ours, on_xla=True), filled(None)
        qkv = jnp.concatenate([q, new, new], 2)
        timers = {
            name: chained(step, qkv, (cache, q), count) for name, (step, cache) in ways.items()
        }
        timers["cuDNN"] = chained(cudnn, q, (old, old), count)
        times = timing.in_turns(timers, rounds=5)
        cells = (f"{name} {us:.1f} us ({times['cuDNN'] / us:.2f})" for name, us in times.items())
        print(f"attention, {batch} x {context}:", ", ".join(cells), flush=True)


def experts(config, sizes):
    count, width, hidden = (128, 2048, 768) if config.hidden_size > 2048 else (16, 64, 64)
    up, down = (
        vj.quantize(normal(count, *s) / 32, "int4") for s in ((width, hidden), (hidden, width))
    )
    layer = normal(width, count), up, timing.copy_of(up), down
    for tokens in sorted({batch for batch, _ in sizes}):
        x, moe = normal(tokens, width), lambda x, layer: vj.moe(x, *layer, top_k=8)
        program = timing.lower_over(moe, x, layer, 8).compile()
        timer = timing.Rotation(x, layer, 8).timer(program)
        print(f"experts, {tokens} tokens: {timing.in_turns({0: timer}, 5)[0]:.1f} us", flush=True)


def model(config, sizes):
    decoder, random = build(config, "int4"), np.random.default_rng(0)
    weights = decoder.nbytes - tree_bytes(decoder.model.embed_tokens)

    def prompts(batch, context):
        return random.integers(0, config.vocab_size, (batch, context))

    def step_seconds(ids, **options):
        arrivals = []

        def note(row, new):
            arrivals.extend([(time.perf_counter(), len(new))] * (row == 0))

        vj.models.generate(decoder, ids, max_new_tokens=NEW_TOKENS, on_tokens=note, **options)
        return (arrivals[-1][0] - arrivals[1][0]) / sum(count for _, count in arrivals[2:])

    def prefill_seconds(decoder, ids):
        start = time.perf_counter()
        vj.models.generate(decoder, ids, max_new_tokens=1)
        return time.perf_counter() - start

    def race(timers):
        for timer in timers.values():  # compiles
            timer()
        return timing.in_turns(timers).items()

    kinds = {"greedy": {}, "top-p": {"temperature": 1.0, "top_p": 0.9}}
    kinds["fp8 cache"] = {"cache_format": "fp8"}
    for batch, context in sizes:
        ids = prompts(batch, context)
        slots = batch * (context + NEW_TOKENS / 2) * config.num_hidden_layers
        floor = (
            weights + slots * 4 * config.num_key_value_heads * config.head_dim
        ) / BYTES_A_SECOND
        timers = {
            name: functools.partial(step_seconds, ids, **kind) for name, kind in kinds.items()
        }
        for name, seconds in race(timers):
            rate = (
                f"{batch / seconds:.0f} tokens a second, {floor / seconds:.2f} of bfloat16's floor"
            )
            print(f"{batch} x {context}, {name}: {rate}", flush=True)
    decoders = {"16": decoder, "8": build(config, vj.Recipe("int4", input_format="int8"))}
    for context in (context for batch, context in sizes if batch == 1):
        ids = prompts(1, context)
        timers = {bits: functools.partial(prefill_seconds, d, ids) for bits, d in decoders.items()}
        for bits, seconds in race(timers):
            print(
                f"prefill of {context}, {bits}-bit inputs: {context / seconds:.0f} tokens a second"
            )


def mixture(config, sizes):
    toy = TOY | {"num_experts": 16, "moe_intermediate_size": 64}
    decoder = build(
        dataclasses.replace(QWEN3_30B, **(toy if config.hidden_size < 2048 else {})), "int4"
    )
    prompt = np.random.default_rng(0).integers(0, decoder.config.vocab_size, sizes[0][1])
    timer = functools.partial(seconds_a_token, decoder, prompt)
    timer()  # compiles
    print(f"mixture, 1 x {len(prompt)}: {1 / timing.in_turns({0: timer})[0]:.0f} tokens a second")


def first_token(config, context):
    keep_programs()
    decoder, arrivals = jax.block_until_ready(build(config, "int4")), []
    start = time.perf_counter()
    options = {"max_new_tokens": 9, "on_tokens": lambda *_: arrivals.append(time.perf_counter())}
    vj.models.generate(decoder, list(range(context)), **options)
    return [arrival - start for arrival in arrivals]


def start(config, sizes):
    """Two processes, one after the other, that share a new cache of programs."""
    with tempfile.TemporaryDirectory() as os.environ[CACHE_VARIABLE]:
        for name in ("first", "second"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                one, two, *_ = pool.apply(first_token, (config, sizes[0][1]))
            print(f"{name} process: a token {one:.1f} s after loading, and the next at {two:.1f} s")


def main():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other processes need room
    parts = {part.__name__: part for part in (attention, experts, model, mixture, start)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    changes = (TOY if args.toy else {}) | {"max_position_embeddings": 2**14}
    config = dataclasses.replace(LLAMA_3_8B, **changes)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)
    for name in args.parts:
        parts[name](config, [(1, 16)] if args.toy else SIZES)


if __name__ == "__main__":
    main()
