"""Continues a prompt with a Llama or Qwen2 model, and prints the text as it comes."""

import argparse
import sys
import time

import viva_jax as vj
from viva_jax.cli import options
from viva_jax.cli.progress import show_progress
from viva_jax.models.checks import require_room
from viva_jax.models.sampling import make_sampler
from viva_jax.models.source import read_config
from viva_jax.models.tokenizer import TextStream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="the text to continue")
    group = parser.add_argument_group("sampling")
    group.add_argument(
        "--max-new-tokens",
        type=options.at_least(1),
        default=128,
        metavar="N",
        help="the most tokens to add (default: %(default)s)",
    )
    group.add_argument(
        "--temperature",
        type=float,
        default=0.0,
        metavar="T",
        help="0, the default, takes the likeliest token; 1 samples the model's own distribution",
    )
    group.add_argument(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="with a --temperature, sample among the fewest tokens that hold this much probability "
        "(default: 1)",
    )
    group.add_argument(
        "--seed",
        type=options.at_least(0),
        default=0,
        metavar="N",
        help="the same seed samples the same text (default: 0)",
    )
    group = parser.add_argument_group("compression")
    group.add_argument("--recipe", metavar="R", help=f"{options.RECIPE_HELP} (default: none)")
    options.add_recipe_options(group)


def run(args: argparse.Namespace) -> None:
    # All that can be refused is, before the weights are fetched.
    recipes = options.read_recipes([] if args.recipe is None else [args.recipe], args)
    sampling = {"temperature": args.temperature, "top_p": args.top_p, "seed": args.seed}
    make_sampler(**sampling)
    config = read_config(args.model, args.revision)
    tokenizer = vj.models.load_tokenizer(args.model, revision=args.revision)
    prompt = tokenizer.encode(args.prompt)
    if not prompt:
        raise ValueError("--prompt is empty; give it some text to continue")
    require_room(config, len(prompt), args.max_new_tokens)

    with show_progress(args.model) as progress:
        model = vj.models.load(
            args.model, *recipes, dtype=args.dtype, revision=args.revision, progress=progress
        )
    stream, arrivals = TextStream(tokenizer, prompt), []

    def show(_: int, tokens: list[int]) -> None:
        arrivals.append((time.perf_counter(), len(tokens)))
        print(stream.add(tokens), end="", flush=True)

    print(args.prompt, end="", flush=True)
    try:
        vj.models.generate(
            model, prompt, max_new_tokens=args.max_new_tokens, on_tokens=show, **sampling
        )
    finally:
        print(stream.add([], last=True), flush=True)
    print(_speed(arrivals), file=sys.stderr)


def _speed(arrivals: list[tuple[float, int]]) -> str:
    """The first two arrivals wait for compilation, so the clock starts at the second."""
    count = sum(tokens for _, tokens in arrivals)
    if len(arrivals) < 3:
        return f"{count} token{'s' * (count != 1)}, too few to time"
    rate = sum(tokens for _, tokens in arrivals[2:]) / (arrivals[-1][0] - arrivals[1][0])
    return f"{count} tokens, {rate:.1f} tokens a second"
