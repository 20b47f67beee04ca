"""Small GEMM problems that, between them, reach every branch of the kernels.

Their shapes are ragged on purpose, and they take more steps than a pipeline has stages.
"""

import dataclasses
import itertools
from collections.abc import Iterator

from viva_jax.formats.catalog import FORMATS
from viva_jax.kernels.checks.trial import DISTRIBUTIONS, Trial
from viva_jax.kernels.device import Gpu
from viva_jax.kernels.gemm.launch import Config
from viva_jax.kernels.gemm.problem import GemmProblem
from viva_jax.kernels.gemm.sm80 import Sm80Config
from viva_jax.kernels.gemm.sm90_mainloop import Sm90Config
from viva_jax.weights.layout import BLOCK
from viva_jax.weights.recipe import Recipe

_FP8_BY_FP8 = Recipe("fp8", input_format="fp8")
_BLOCK_FP8 = Recipe("fp8", 128, input_format="fp8", input_group_size=128)
_SM80: dict[str, Config] = {
    "streaming": Sm80Config(16, 48, 64, warps_n=1, warps_k=4, stages=2),
    "sliced": Sm80Config(8, 32, 128, warps_n=2, warps_k=2, stages=3),
    "tiled": Sm80Config(48, 128, 64, warps_n=4, warps_k=1, stages=2, raster_group=2, late=2),
}
_SM90: dict[str, Config] = {
    "cluster": Sm80Config(16, 32, 64, warps_n=1, warps_k=4, stages=2, split_k=2),
    "persistent": Sm90Config(32, 128, 128, 2, 3, commit_groups=2, raster_group=2, max_ctas=2),
    "multicast": Sm90Config(16, 128, 128, 1, 2, multicast=2, max_ctas=4),
    "split-K": Sm90Config(48, 192, 128, 3, 2, commit_groups=2, split_k=3, unroll=2),
}


def variants(gpu: Gpu) -> Iterator[tuple[str, Trial, Config]]:
    """Names, trials and configs: each encoding on both kernels, each feature on every shape."""
    configs = _SM80 | (_SM90 if gpu.hopper else {})
    families = [list(_SM80), *([list(_SM90)[1:]] if gpu.hopper else [])]
    cases = [
        (name, trial, family[i % 3])
        for i, (name, trial) in enumerate([*_encodings(), *_eight_bit_inputs(), *_transposes()])
        for family in families
    ]
    cases += [(*feature, shape) for feature, shape in itertools.product(_features(), configs)]
    for name, trial, shape in cases:
        if trial.problem.kind != "e4m3" or gpu.capability >= 89:
            yield f"{name}, {shape}", trial, _adapted(configs[shape], trial.problem)
    yield from _ends(gpu)
    if gpu.hopper:
        yield from _short_tiles()
        tall = Trial(Recipe("int4", input_format="fp8"), 600, 1128, 336)
        yield (
            "int4 by fp8, lookahead",
            tall,
            Sm90Config(256, 128, 128, 2, 4, max_ctas=4, lookahead=1),
        )


def _adapted(config: Config, problem: GemmProblem) -> Config:
    if isinstance(config, Sm90Config):
        whole_groups = problem.transposed and config.tile_n == 192
        return dataclasses.replace(config, tile_n=128, consumers=2) if whole_groups else config
    if problem.transposed:  # a warp takes a whole k-block, so less fits an RTX 4090
        tile_k = BLOCK if problem.encoding is None else config.tile_k
        return dataclasses.replace(config, tile_n=BLOCK * config.warps_n, tile_k=tile_k, stages=2)
    return dataclasses.replace(config, late=config.late * (not problem.scales_partials))


def _ends(gpu: Gpu) -> Iterator[tuple[str, Trial, Config]]:
    streaming = Sm80Config(8, 32, 128, warps_n=1, warps_k=4, stages=3, split_k=1 + gpu.hopper)
    gated = Trial(
        "nf4", 3, 1128, 203, "float16", weights=2, activation="silu", norm_dtype="float32"
    )
    yield "norm, streaming", gated, streaming
    both = Trial("int4+2:4", 1, 1152, 200, norm_dtype="bfloat16", residual_dtype="bfloat16")
    yield "norm and residual, sliced", both, _SM80["sliced"]
    for format in ("int8", "fp8")[: 1 + (gpu.capability >= 89)]:
        recipe, norm = Recipe("int4", input_format=format), {"int8": "bfloat16"}.get(format)
        rounding = Trial(recipe, 3, 1152, 200, widened=True, norm_dtype=norm, rounds_x=True)
        yield f"rounding x to {format}, streaming", rounding, streaming
    for name, experts in (("a weight", None), ("experts", 5)):
        fetching = Trial("int4+2:4", 7, 1152, 400, experts=experts, prefetches=True)
        yield f"prefetching {name}", fetching, dataclasses.replace(streaming, split_k=1)
    few = Trial("int4", 8, 1152, 200, weights=2, experts=70, bias_dtype="float32")
    yield "few rows of experts", few, streaming
    added = Trial("w8a8", 7, 896, 203, out_dtype="float32", residual_dtype="float32")
    yield "residual, one slice", added, Sm80Config(8, 128, 64, warps_n=4, warps_k=1, stages=2)


def _short_tiles() -> Iterator[tuple[str, Trial, Config]]:
    for recipe in ("bfloat16", "int4+2:4", "w8a8"):
        # Some experts end in the first half of a tile, and some in the second.
        trial = Trial(recipe, 1160, 896, 200, experts=8, bias_dtype="float32")
        yield f"large {recipe} experts", trial, Sm90Config(96, 128, 128, 2, 3, 2, 2, max_ctas=4)
    # Of the halves, some are full, some ragged and some empty.
    config = Sm90Config(64, 128, 128, 2, 3, 2, raster_group=1, max_ctas=4, halved=3)
    lone = dataclasses.replace(config, tile_k=64, commit_groups=1, unroll=2, multicast=2)
    yield "halved 2:4 tiles", Trial("2:4", 150, 832, 520), lone
    yield "halved nf4 tiles", Trial("nf4", 150, 896, 203), config
    yield "halved w8a8 tiles", Trial("w8a8", 170, 896, 264), config
    yield "halved fp8 tiles", Trial(_BLOCK_FP8, 170, 896, 264), config


def _encodings() -> Iterator[tuple[str, Trial]]:
    recipes = {name: Recipe(name) for name in FORMATS} | {
        "values": Recipe(),
        "int8 by int8": Recipe("int8", input_format="int8"),
        "fp8 by fp8": _FP8_BY_FP8,
        "int4 with zero points": Recipe("int4", 32, symmetric=False),
    }
    distributions = itertools.cycle(DISTRIBUTIONS)
    for (name, recipe), sparsity, dtype in itertools.product(
        recipes.items(), (None, "2:4"), ("bfloat16", "float16")
    ):
        inputs = 1152 if recipe.format is None and sparsity is None else 1128
        recipe, values = dataclasses.replace(recipe, sparsity=sparsity), next(distributions)
        trial = Trial(recipe, 71, inputs, 336, dtype, values=values)
        yield " ".join(filter(None, (name, sparsity, dtype))), trial
    base = Trial("int4", 39, 1128, 328)
    for name, recipe, weight_dtype in (
        ("int4 by int8 in small groups", Recipe("int4", 32, input_format="int8"), None),
        ("grouped fp8 by fp8", Recipe("fp8", 128, input_format="fp8"), None),
        ("whole-channel zero points", Recipe("int4", -1, symmetric=False), "float32"),
        ("negative float16 scales", Recipe("int4", 256, search=True), "float16"),
        ("whole-channel nvfp4", Recipe("nvfp4", -1), None),
        ("int3 with zero points", Recipe("int3", 32, symmetric=False), None),
        ("int2 with zero points", Recipe("int2", 16, symmetric=False), None),
        ("whole-channel int2 by int8", Recipe("int2", -1, input_format="int8"), None),
    ):
        yield name, dataclasses.replace(base, recipe=recipe, weight_dtype=weight_dtype)


def _eight_bit_inputs() -> Iterator[tuple[str, Trial]]:
    """Group scales on the 8-bit MMAs, and quantized inputs on the 16-bit ones."""
    recipes = {
        "int4 by int8": Recipe("int4", input_format="int8"),
        "int4 by fp8": Recipe("int4", input_format="fp8"),
        "asymmetric int4 by int8": Recipe("int4", 64, False, input_format="int8"),
        "asymmetric int4 by fp8": Recipe("int4", 256, False, input_format="fp8"),
        "whole-channel int4 by int8": Recipe("int4", -1, input_format="int8"),
        "mxfp4 by fp8": Recipe("mxfp4", input_format="fp8"),
        "block fp8": _BLOCK_FP8,
        "int8 by groups of int8": Recipe("int8", input_format="int8", input_group_size=128),
    }
    distributions = itertools.cycle(DISTRIBUTIONS)
    for (name, recipe), sparsity in itertools.product(recipes.items(), (None, "2:4")):
        recipe, values = dataclasses.replace(recipe, sparsity=sparsity), next(distributions)
        trial = Trial(recipe, 71, 1128, 336, "float16" if sparsity else "bfloat16", values=values)
        yield " ".join(filter(None, (name, sparsity))), trial
    for name in ("int4 by int8", "block fp8"):
        yield f"widened {name}", Trial(recipes[name], 39, 1128, 328, widened=True)


def _transposes() -> Iterator[tuple[str, Trial]]:
    recipes: dict[str, Recipe | str] = {name: name for name in (*FORMATS, "w8a8", "2:4")}
    del recipes["int3"]  # XLA runs it
    recipes |= {f"{name}+2:4": f"{name}+2:4" for name in ("int4", "nf4", "int8", "w8a8")}
    recipes["asymmetric int4"] = Recipe("int4", 32, symmetric=False)
    for i, (name, recipe) in enumerate(recipes.items()):
        dtype = "float16" if i % 2 else "bfloat16"
        yield f"transposed {name}", Trial(recipe, 71, 1128, 330, dtype, transposed=True)


def _features() -> Iterator[tuple[str, Trial]]:
    def trial(recipe: str, outputs: int, activation: str, **options: object) -> Trial:
        base = Trial(recipe, 75, 896, outputs, activation=activation)
        return dataclasses.replace(base, **options)  # type: ignore[arg-type]

    yield "bias and gelu", trial("int4", 331, "gelu", bias_dtype="bfloat16", inputs=891)
    yield (
        "float32 result",
        trial("w8a8", 200, "gelu_exact", bias_dtype="float32", out_dtype="float32"),
    )
    yield "gated", trial("nvfp4", 200, "silu", weights=2, dtype="float16")
    yield "experts", trial("int4+2:4", 200, "silu", weights=2, experts=5, bias_dtype="float16")
    yield "int3 experts", trial("int3", 200, "silu", weights=2, experts=5)
    yield "plain experts", trial("bfloat16", 208, "relu", experts=40)
    yield (
        "block fp8 experts",
        Trial(_BLOCK_FP8, 75, 896, 200, weights=2, experts=5, activation="silu"),
    )
    yield "transposed experts", Trial("int4", 75, 896, 200, experts=5, transposed=True)
    yield "transposed plain experts", Trial("bfloat16", 75, 880, 192, experts=5, transposed=True)
    # Sums that the tensor cores alone would get wrong.
    long = Trial("w8a8", 19, 2**17 + 128, 48, out_dtype="float32", values="one-signed")
    yield "long int8 sums", long
    yield "long fp8 sums", dataclasses.replace(long, recipe=_FP8_BY_FP8, inputs=2**15, weights=2)
    yield "long 16-bit sums", dataclasses.replace(long, recipe="int4+2:4")
