"""What distillation wins back, and what a step of it costs at Llama-3-8B's size. For a GPU.

    python benchmarks/recovery.py table valid.txt test.txt
    python benchmarks/recovery.py table valid.txt test.txt --recipe int2 --rate 1 --rate 2
    python benchmarks/recovery.py step

`table` takes the steps of `calibrate(..., distill=True)`, by "best" and once at each rate. The
rate is chosen on 32 windows of the first file that calibration did not see, and only the chosen
model meets the second file. `step` trains the scales of random int4 weights; `--toy` tries it on
any device.
"""

import argparse
import dataclasses
import statistics
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from generate import LLAMA_3_8B, TOY, build

import viva_jax as vj
from viva_jax.models.calibration.distillation.text import continued_windows, extended_windows
from viva_jax.models.calibration.mesh import read_mesh
from viva_jax.models.calibration.resume import Journal
from viva_jax.progress import quiet
from viva_jax.weights.recipe import as_recipe

RECIPES = ("int4", "int3", "int2", "2:4", "int4+2:4")
CALIBRATING, VALIDATING, HELD_OUT = slice(32), slice(48, 80), 32  # windows


def timed_distill(*arguments, **options):
    """The model, and the seconds of a median step."""
    times = []
    model = vj.models.distill(
        *arguments, sample=False, progress=lambda *_: times.append(time.perf_counter()), **options
    )
    return model, statistics.median(np.diff(times))


def table(args):
    original = vj.models.load(args.model, dtype="float32")
    reading = {"tokenizer": vj.models.load_tokenizer(args.model), "window_size": args.window_size}
    valid, test = (
        vj.models.calibration_windows(original, file, windows=count, **reading)
        for file, count in ((args.valid, VALIDATING.stop), (args.test, 16))
    )
    # The original writes once for all runs, in the type that it is stored in.
    start, count = time.perf_counter(), args.tokens // args.window_size + HELD_OUT
    alone = read_mesh(None, ()), Journal(None), quiet
    writer = vj.models.load(args.model)
    extended = extended_windows(writer, valid[CALIBRATING], args.tokens, *alone)
    text = continued_windows(writer, valid[CALIBRATING], count, *alone)
    print(f"Wrote {text.size:,} tokens in {time.perf_counter() - start:.0f} s")
    print(f"{args.model} scores {vj.models.perplexity(original, test):.2f}\n")
    print(
        "| Recipe | Calibrated | Distilled | Seconds of steps | On the validation text, by rate |"
    )
    print("|---|--:|--:|--:|---|", flush=True)
    for name in args.recipe or RECIPES:
        recipe = as_recipe(name)
        recipe = dataclasses.replace(recipe, group_size=recipe.format and 64, method="best")
        small = vj.models.calibrate(original, {"model.layers.*": recipe}, extended)
        runs, curves = [], []
        for rate in args.rate or [1]:
            options = {"tokens": args.tokens, "train": args.train, "report": curves.append}
            model, seconds = timed_distill(small, original, text, rate=rate, **options)
            runs.append((vj.models.perplexity(model, valid[VALIDATING]), rate, model))
        model = min(runs, key=lambda run: run[0])[2]
        before, after = (vj.models.perplexity(one, test) for one in (small, model))
        tried = ", ".join(f"{run[1]:g}: {run[0]:.2f}" for run in runs)
        row = f"{before:.2f} | {after:.2f} | {seconds * len(curves[0].losses):.0f} | {tried}"
        print(f"| `{name}` | {row} |", flush=True)


def step(args):
    config = dataclasses.replace(LLAMA_3_8B, **(TOY if args.toy else {}))
    shape = args.batch_size * 5, 32 if args.toy else 512
    windows = np.random.default_rng(0).integers(0, config.vocab_size, shape)
    warnings.filterwarnings("ignore", ".*the training was dropped")  # the weights are random
    options = {"tokens": windows.size, "train": "scales", "batch_size": args.batch_size}
    models = build(config, "int4"), build(config, None)
    _, seconds = timed_distill(*models, windows, report=print, **options)
    print(f"A step of {args.batch_size} x {shape[1]} tokens takes {seconds:.2f} s")
    if peak := (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        print(f"The device held at most {peak / 2**30:.1f} GiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("table")).set_defaults(run=table)
    command.add_argument("valid", type=Path, help="the text to calibrate and to choose on")
    command.add_argument("test", type=Path, help="the text to report on")
    command.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    command.add_argument("--recipe", action="append", help=f"by default {', '.join(RECIPES)}")
    command.add_argument("--rate", action="append", type=float, help="by default 1")
    command.add_argument("--tokens", type=int, default=2**24)
    command.add_argument("--train", default="all", choices=("all", "scales"))
    command.add_argument("--window-size", type=int, default=512)
    (command := commands.add_parser("step")).set_defaults(run=step)
    command.add_argument("--batch-size", type=int, default=8)
    command.add_argument("--toy", action="store_true", help="a tiny model")
    args = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)
    args.run(args)


if __name__ == "__main__":
    main()
