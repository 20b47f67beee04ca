"""What to do to a weight, as a value."""

import dataclasses
import numbers

import jax.numpy as jnp
from jax.typing import DTypeLike

from viva_jax.formats.catalog import FORMATS, INPUT_FORMATS
from viva_jax.weights.weight import FLOAT_DTYPES, Encoding

METHODS = ("nearest", "gptq", "awq", "smoothquant", "wanda", "sparsegpt", "best")
WHOLE_CHANNEL = -1


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to compress a weight.

    Attributes:
        format: "int8", "fp8", "int4", "nf4", "nvfp4" or "mxfp4" to quantize; "float32",
            "bfloat16" or "float16" to cast; None to keep the values as they are.
        group_size: Inputs that share a scale. None is the format's default, and -1 a whole
            output channel.
        symmetric: False gives int4 groups zero points.
        sparsity: "2:4" keeps two of every four inputs.
        input_format: "int8" or "fp8" makes products quantize `x` too, token by token.
        method: "nearest" needs no data. "gptq", "awq", "smoothquant", "wanda", "sparsegpt" and
            "best" need calibration inputs.
        search: Whether to pick scales by their error, not by the largest value.
    """

    format: str | None = None
    group_size: int | None = None
    symmetric: bool = True
    sparsity: str | None = None
    input_format: str | None = None
    method: str = "nearest"
    search: bool = False

    def __post_init__(self) -> None:
        for name, choices in (
            ("format", (*FORMATS, *FLOAT_DTYPES, None)),
            ("sparsity", ("2:4", None)),
            ("input_format", (*INPUT_FORMATS, None)),
            ("method", METHODS),
            ("symmetric", (True, False)),
            ("search", (True, False)),
        ):
            value = getattr(self, name)
            if isinstance(value, jnp.dtype):  # it equals its name, but would not be found by it
                value = value.name
            if value not in choices:
                raise ValueError(
                    f"unknown {name} {value!r}; choose one of {', '.join(map(str, choices))}"
                )
            object.__setattr__(self, name, choices[choices.index(value)])
        size = self.group_size
        if size is not None:
            if isinstance(size, bool) or not isinstance(size, numbers.Integral):
                raise TypeError(f"group_size must be an integer or None, not {size!r}")
            if size < 1 and size != WHOLE_CHANNEL:
                raise ValueError(f"group_size must be positive, or -1 for a channel, not {size}")
            object.__setattr__(self, "group_size", int(size))
        if not self.symmetric and not (self.format in FORMATS and FORMATS[self.format].zero_points):
            raise ValueError(f"symmetric=False needs the format int4, not {self.format}")
        for name in ("group_size", "input_format", "search"):
            if getattr(self, name) and self.format not in FORMATS:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} needs a quantized format "
                    f"({', '.join(FORMATS)}), not {self.format}"
                )


def as_recipe(recipe: Recipe | str) -> Recipe:
    """Reads a short name, such as "int4", "2:4", "int8+2:4", "w8a8" or "bfloat16".

    The name "mxfp4" turns `search` on. OCP's rule for its scales saturates up to a quarter of a
    group's largest value, which costs models far more than it does with any other format.
    """
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"a recipe is a Recipe or a short name such as 'int4', not {recipe!r}")
    words = [word.strip() for word in recipe.split("+")]
    sparsity = None
    if "2:4" in words:
        sparsity = words.pop(words.index("2:4"))
    if words == ["w8a8"]:
        return Recipe("int8", sparsity=sparsity, input_format="int8")
    if len(words) > 1 or (words and words[0] not in (*FORMATS, *FLOAT_DTYPES)):
        raise ValueError(
            f"unknown recipe {recipe!r}; choose 2:4, or one of "
            f"{', '.join((*FORMATS, 'w8a8', *FLOAT_DTYPES))}, alone or followed by +2:4"
        )
    return Recipe(words[0] if words else None, sparsity=sparsity, search=words == ["mxfp4"])


def usual_dtype(recipe: Recipe | str | None) -> str:
    """What a recipe's products are meant to run in: the type that it casts to, or bfloat16."""
    format = None if recipe is None else as_recipe(recipe).format
    return format if format in FLOAT_DTYPES else "bfloat16"


def encoding_of(recipe: Recipe, dtype: DTypeLike) -> Encoding:
    """What the recipe makes of a weight of this dtype."""
    name = jnp.dtype(dtype).name
    if recipe.format not in FORMATS:
        return Encoding(recipe.format or name, sparsity=recipe.sparsity)
    format = FORMATS[recipe.format]
    size = None if recipe.group_size == WHOLE_CHANNEL else recipe.group_size or format.group_size
    scale_dtype = format.scale_dtype or name
    return Encoding(name, format.name, recipe.sparsity, size, scale_dtype, recipe.input_format)
