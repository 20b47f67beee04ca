"""Lists the format, shape and size of each tensor in a checkpoint: ours, dense or another tool's.

A quantized layer is one row, with its scales. Linear layers are shown as [in, out].
"""

import argparse
import dataclasses
import json

import viva_jax as vj


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a safetensors file, a folder or a hub name")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(args: argparse.Namespace) -> None:
    listing = vj.inspect(args.path, revision=args.revision)
    if args.json:
        print(json.dumps([dataclasses.asdict(row) for row in listing.rows], indent=2))
    else:
        print(listing)
