"""Applying recipes to one weight, or to a tree of them."""

from typing import Any

import jax
import jax.numpy as jnp

from viva_jax.formats.catalog import FORMATS
from viva_jax.weights.axes import Axes, AxisSpec
from viva_jax.weights.checks import as_float_array, require_finite
from viva_jax.weights.prune import prune
from viva_jax.weights.quantize import quantize
from viva_jax.weights.recipe import Recipe, as_recipe
from viva_jax.weights.roles import find_roles
from viva_jax.weights.rules import RecipeSpec, Rules, path_name
from viva_jax.weights.weight import FLOAT_DTYPES, CompressedWeight


def compress(tree: Any, recipe: RecipeSpec) -> Any:
    """Returns a pytree in which each weight is compressed by its recipe.

    A bare array, or a list of arrays, is compressed whole. In a tree with names only the linear
    layers' kernels are: biases and norms stay, and so do embeddings and convolutions unless a
    rule names them. An array that occurs twice is compressed once.

    Args:
        tree: Any pytree. `jax.ShapeDtypeStruct` leaves give abstract weights.
        recipe: A `Recipe`, a short name such as "int4", "2:4", "int8+2:4", "w8a8" or "bfloat16",
            or rules by path, where the first match wins: `{"*lm_head*": None, "*": "int4"}`.

    Raises:
        ValueError: If a rule matches no weight, a weight is not finite, or a recipe needs
            calibration inputs.
    """
    rules = Rules(recipe)
    pairs, structure = jax.tree_util.tree_flatten_with_path(
        tree, is_leaf=lambda leaf: isinstance(leaf, CompressedWeight)
    )
    names = [path_name(path) for path, _ in pairs]
    roles = find_roles(pairs, rules)
    rules.require_matches(
        name
        for name, role in zip(names, roles, strict=True)
        if role is not None or (rules.pattern_for(name) and not rules.recipe_for(name))
    )
    done: dict[Any, Any] = {}
    leaves = []
    for name, (_, leaf), role in zip(names, pairs, roles, strict=True):
        chosen = rules.recipe_for(name)
        if role is not None and chosen is not None:
            key = id(leaf), chosen, role
            if key not in done:
                done[key] = apply_recipe(leaf, chosen, **role._asdict(), name=name or "the array")
            leaf = done[key]
        leaves.append(leaf)
    return jax.tree.unflatten(structure, leaves)


def apply_recipe(
    w: Any,
    recipe: Recipe | str,
    *,
    in_axis: AxisSpec = None,
    out_axis: AxisSpec = None,
    name: str = "w",
) -> Any:
    """Casts, prunes and rounds one weight, as far as the recipe says. Errors mention `name`.

    The result is a `CompressedWeight`, or a plain array if the recipe only casts. It is abstract
    if `w` is a `jax.ShapeDtypeStruct`.
    """
    recipe = as_recipe(recipe)
    axes: Any = {"in_axis": in_axis, "out_axis": out_axis}
    if recipe.method != "nearest":
        raise ValueError(
            f"{name}: method={recipe.method!r} needs calibration inputs; pass them to "
            "viva_jax.nn.compress, or use method='nearest'"
        )
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(w)):
        return jax.eval_shape(lambda w: apply_recipe(w, recipe, **axes, name=name), w)
    if isinstance(w, CompressedWeight):
        if (recipe.sparsity and w.sparsity) or (
            recipe.format and (w.format or recipe.format in FLOAT_DTYPES)
        ):
            raise ValueError(f"{name} is compressed already, as {w}; decompress it first")
    else:
        w = as_float_array(w, name)
        try:
            Axes.of(w.shape, in_axis, out_axis)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        require_finite(w, name)
        if recipe.format in FLOAT_DTYPES:
            w = w.astype(recipe.format)
            if recipe.format == jnp.dtype(jnp.float16).name:
                require_finite(w, f"{name}, cast to float16 (bfloat16 has a wider range),")
    if recipe.sparsity is not None:
        w = prune(w, **axes)
    if recipe.format in FORMATS:
        w = quantize(
            w,
            recipe.format,
            group_size=recipe.group_size,
            symmetric=recipe.symmetric,
            input_format=recipe.input_format,
            search=recipe.search,
            **axes,
        )
    return w
