"""Hopper's tiles of 192 and 256 tokens, whose promoting loop looks a stage ahead.

The shapes are ragged, and each CTA takes several tiles.
"""

import dataclasses

from viva_jax.kernels.checks.trial import Trial
from viva_jax.kernels.gemm.sm90_mainloop import Sm90Config
from viva_jax.weights.recipe import Recipe

_INT4_BY_FP8 = Recipe("int4", input_format="fp8")
_MXFP4 = Recipe("mxfp4", input_format="fp8")
_SPARSE = Recipe("int4", sparsity="2:4", input_format="int8")
_GROUPED_FP8 = Recipe("fp8", 128, input_format="fp8")
_LONG = {"inputs": 14336, "values": "one-signed", "out_dtype": "float32"}


def _trial(recipe, **options):
    return dataclasses.replace(Trial(recipe, 600, 1128, 336), **options)


def _ahead(tile_m, **options):
    return Sm90Config(tile_m, 128, 128, 2, 4, max_ctas=4, lookahead=1, **options)


TALL_CASES = {
    "int4 by fp8, long sums": (_trial(_INT4_BY_FP8, **_LONG), _ahead(256)),
    "int4 by fp8, two stages": (_trial(_INT4_BY_FP8, inputs=136), _ahead(192, multicast=2)),
    "int4 by fp8, experts": (_trial(_INT4_BY_FP8, experts=3), _ahead(256)),
    "int4 by int8": (_trial(Recipe("int4", input_format="int8")), _ahead(192)),
    "asymmetric int4 by int8": (
        _trial(Recipe("int4", 64, False, input_format="int8")),
        _ahead(192, commit_groups=2),
    ),
    "asymmetric int4 by fp8": (_trial(Recipe("int4", 256, False, input_format="fp8")), _ahead(256)),
    "mxfp4, long sums": (_trial(_MXFP4, **_LONG), _ahead(192)),
    "mxfp4, halved": (_trial(_MXFP4, values="heavy-tailed"), _ahead(256, halved=3)),
    "mxfp4 2:4": (
        _trial(dataclasses.replace(_MXFP4, sparsity="2:4"), dtype="float16"),
        _ahead(256),
    ),
    "int4 2:4, long sums": (_trial(_SPARSE, **_LONG), _ahead(256, multicast=2, halved=1)),
    "int4 2:4, experts": (_trial(_SPARSE, experts=3), _ahead(192)),
    "grouped fp8": (_trial(_GROUPED_FP8, values="one-signed"), _ahead(192, halved=3)),
    "grouped fp8 2:4": (_trial(dataclasses.replace(_GROUPED_FP8, sparsity="2:4")), _ahead(256)),
}
