"""Compresses a Llama or Qwen2 model by each recipe, and shows its size and quality.

With --text, quality is the perplexity on that file. Without, the model samples a text of its
own, and quality is the KL divergence and the top-1 agreement with the original.
"""

import argparse
import time
from typing import Any

import viva_jax as vj
from viva_jax.checkpoints.documents import read_text
from viva_jax.cli import options
from viva_jax.cli.progress import show_progress
from viva_jax.cli.results import Result, print_json, print_table

DEFAULT_RECIPES = ("int8", "int4")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    group = parser.add_argument_group("compression")
    group.add_argument(
        "--recipe",
        action="append",
        metavar="R",
        help=f"{options.RECIPE_HELP}. Repeat it for more rows (default: int8 and int4)",
    )
    options.add_recipe_options(group)
    group = parser.add_argument_group("quality")
    group.add_argument("--text", metavar="FILE", help="measure perplexity on this text")
    group.add_argument(
        "--windows",
        type=options.at_least(1),
        default=16,
        metavar="N",
        help="windows to measure on (default: %(default)s)",
    )
    group.add_argument(
        "--window-size",
        type=options.at_least(2),
        metavar="N",
        help="tokens in a window (default: 512, or 128 of sampled text)",
    )


def run(args: argparse.Namespace) -> None:
    load = vj.models.load  # first, since it names a missing extra
    from viva_jax.models import evaluation
    from viva_jax.models.rules import tensor_recipes
    from viva_jax.models.source import read_config

    # All that can be refused is, before the weights are fetched.
    names = args.recipe or DEFAULT_RECIPES
    recipes = options.read_recipes(names, args)
    config = read_config(args.model, args.revision)
    for recipe in recipes:
        tensor_recipes(config, recipe)
    windows = None if args.text is None else _text_windows(args, config)

    loading = {"dtype": args.dtype, "revision": args.revision}
    with show_progress("original") as progress:
        model = load(args.model, **loading, progress=progress)
        if windows is None:
            windows = evaluation.sample_windows(
                model, count=args.windows, size=args.window_size, progress=progress
            )
        baseline, bytes_before = evaluation.Baseline(model, windows, progress), model.nbytes

    results = []
    for name, recipe in zip(names, recipes, strict=True):
        del model  # the device holds one model at a time
        with show_progress(name) as progress:
            start = time.perf_counter()
            model = load(args.model, recipe, **loading, progress=progress)
            seconds = time.perf_counter() - start
            quality = baseline.compare(model, progress)
        backends = evaluation.block_backends(model, windows)
        results.append(Result(name, bytes_before, model.nbytes, quality, backends, seconds))
    if args.json:
        print_json(results)
    else:
        print_table(results, args.model, args.text, windows.shape)


def _text_windows(args: argparse.Namespace, config: Any) -> Any:
    from viva_jax.models.checks import require_context
    from viva_jax.models.evaluation import WINDOW_SIZE, token_windows

    size = args.window_size or WINDOW_SIZE
    require_context(config, size)
    text = read_text(args.text)
    tokenizer = vj.models.load_tokenizer(args.model, revision=args.revision)
    return token_windows(tokenizer, text, count=args.windows, size=size, name=args.text)
