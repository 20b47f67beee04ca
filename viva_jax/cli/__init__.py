"""The `viva-jax` command.

Each command is a module of this package, named in `COMMANDS`, with two functions:

    def add_arguments(parser: argparse.ArgumentParser) -> None
    def run(args: argparse.Namespace) -> int | None     # the exit status; None is 0

Only the chosen command's module is imported, and its docstring heads its help. It reports bad
input by raising one of `USER_ERRORS`. Results go to stdout, and progress goes to stderr.
Text that others wrote is printed through `tell`, or `printable`.
"""

import argparse
import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

from viva_jax import __version__
from viva_jax.cache import keep_programs
from viva_jax.display import printable, tell

COMMANDS = {
    "compress": "compress a language model, and measure its size and quality",
    "generate": "continue a prompt with a language model",
    "chat": "hold a conversation with a chat model",
    "eval": "score a language model on tasks, beside its original",
    "inspect": "list the format, shape and size of each tensor in a checkpoint",
    "plan": "estimate a model's memory and speed on a device",
    "bench": "time a recipe beside XLA's bfloat16 matmul",
    "doctor": "check the installation and the GPU",
}
RUN_MODELS = ("compress", "generate", "chat", "eval")
USER_ERRORS = (ValueError, TypeError, OSError, ImportError, MemoryError)
# Compressing compiles a hundred programs and runs each briefly, so tuning them for a GPU would take
# longer than it saves.
NO_AUTOTUNING = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status: 1 for bad input, 2 for bad usage."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = _parser(words[0] if words else None).parse_args(words)
        if argv is None and words[0] in RUN_MODELS:  # a program that calls us keeps its settings
            keep_programs()
            if words[0] == "compress":
                os.environ.setdefault("XLA_FLAGS", NO_AUTOTUNING)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = args.run(args) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        tell("viva-jax: interrupted")
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        expected = isinstance(error, USER_ERRORS) or "RESOURCE_EXHAUSTED" in str(error)
        if not expected or os.environ.get("VIVA_JAX_TRACEBACK"):
            sys.excepthook = lambda *error: tell("".join(traceback.format_exception(*error)))
            raise
        tell(f"viva-jax: error: {str(error) or type(error).__name__}")
        return 1


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    tell(f"viva-jax: warning: {message}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="viva-jax",
        description="Smaller weights and faster matrix products for JAX.",
        epilog="Set VIVA_JAX_TRACEBACK=1 to see the traceback of an error.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"viva-jax {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"viva_jax.cli.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
