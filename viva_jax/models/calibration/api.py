"""Compressing a decoder with calibration text."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from jax.sharding import Mesh
from jax.typing import ArrayLike

from viva_jax.conversion.layer import Layer
from viva_jax.conversion.report import Summary, require_report, row_of
from viva_jax.models.architecture.block import Weights
from viva_jax.models.architecture.checks import as_windows
from viva_jax.models.architecture.config import (
    tensor_recipes,
)
from viva_jax.models.architecture.decoder import Decoder, require_decoder
from viva_jax.models.calibration.bit_allocation import allocate_bits, teams_within, with_head
from viva_jax.models.calibration.distillation.api import distill_tensors, twin
from viva_jax.models.calibration.distillation.settings import Settings
from viva_jax.models.calibration.distillation.text import extended_windows
from viva_jax.models.calibration.mesh import read_mesh, require_same_job, without_set_mesh
from viva_jax.models.calibration.pipeline import (
    calibrate_tensors,
    require_calibratable,
)
from viva_jax.models.calibration.resume import Journal
from viva_jax.models.calibration.stage import Part, reads_inputs
from viva_jax.models.text import calibration_windows, sampled_window_size
from viva_jax.progress import Progress, read_progress
from viva_jax.weights.recipe import Recipe
from viva_jax.weights.rules import RecipeSpec, Rules
from viva_jax.weights.unread import read_leaves

ERRORS_NOTE = "An error is that of the layer's outputs on the calibration text, before any tuning."


@without_set_mesh
def calibrate(
    model: Decoder,
    recipe: RecipeSpec,
    windows: ArrayLike | None = None,
    *,
    bits: float | None = None,
    distill: int | Mapping[str, Any] = False,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | Journal | None = None,
    progress: Progress | None = None,
    report: Callable[[Summary], Any] | None = None,
) -> Decoder:
    """Returns a compressed copy of a decoder, calibrated block by block.

    The default device holds one block and the windows' activations at a time, and each result goes
    back to where its original is. So a model that was loaded on the CPU may exceed the GPU.

    Args:
        model: From `load`, with no recipe.
        recipe: "auto", a `Recipe("int4", method="best")`, or rules by path, as for `load`.
            Where it states no method, that is "gptq", or under "auto" "qep".
        windows: Token ids `[windows, length]`, as from `calibration_windows`, or batches with
            "input_ids" and "attention_mask". By default the model samples its own text,
            or conversations if it has a chat template.
        bits: The average bits a weight to meet, by a format for each layer; see `allocate_bits`.
        distill: Whether to go on with the function `distill`, which trains the whole model. It
            may be a dict of that function's options, or its budget as a number of windows.
            The model then also writes more text to calibrate on, unless `sample` is False.
        mesh: Its devices share out the windows, whose number they must divide, and `distill`'s
            work. If it spans several hosts, each holds the model and makes the same call.
        checkpoint: A folder for finished steps. The same call goes on from them after an
            interruption, and removes them when it is done.
        progress: Called with a description, the steps done, and their number.
        report: Called with a `Summary` of each layer's recipe, size and error; `print` will do.

    Raises:
        ValueError: If a method does not suit its recipe, nothing would read the windows, a layer is
            compressed already, or calibration meets a value that is not finite.
        OSError: If the checkpoint cannot be written.
    """
    require_decoder(model, advice="viva_jax.nn.compress calibrates other models")
    devices = read_mesh(mesh, model)
    if settings := Settings.of(distill, 1):
        settings.require_fits(devices)
    require_report(report)
    recipe = Rules(recipe).with_data(used=bits is not None or bool(settings), decoder=True)
    config, progress = model.config, read_progress(progress)
    recipes = tensor_recipes(config, recipe)
    tensors = with_head(model.tensors(), recipes)
    require_calibratable(tensors, recipes)
    if bits is not None:
        teams_within(bits, tensors, recipes)  # refuses before the windows are sampled
    with Journal.of(checkpoint) as journal:
        if windows is None:
            size = sampled_window_size(config, recipe, bool(settings))
            windows = calibration_windows(model, window_size=size, progress=progress)
        ids = as_windows(config, windows)
        if len(ids) % devices.size:
            raise ValueError(f"{devices.size} devices cannot share out {len(ids)} windows evenly")
        settings = Settings.of(distill, ids.shape[1])
        if bits is not None:
            rules = allocate_bits(model, recipe, ids, bits=bits, progress=progress)
            recipes = tensor_recipes(config, rules)
        identity = settings and settings.identity
        require_same_job(devices, ids, (recipes, identity))
        journal.begin("calibration", config, tensors, recipes, ids, identity)
        shared = None if mesh is None else devices
        text = ids
        if settings and settings.sample and reads_inputs(recipes, ""):
            text = extended_windows(model, ids, settings.tokens, devices, journal, progress)
        part = calibrate_tensors(config, tensors, recipes, text, journal, progress, shared)
        result = read_leaves(tensors | part.tensors)
        if settings:
            result |= distill_tensors(result, model, ids, settings, devices, journal, progress)
        if report is not None:
            report(_summary(tensors, result, recipes, part))
        return twin(model, result)


def _summary(before: Weights, after: Weights, recipes: dict[str, Recipe], part: Part) -> Summary:
    rows = []
    for name in recipes:
        row = row_of(Layer((name.removesuffix(".weight"),), "linear", after[name]))
        row = dataclasses.replace(row, original_bytes=before[name].nbytes)
        if name in part.outcomes:
            error, rtn_error, note = part.outcomes[name]
            note = "; ".join(filter(None, (f"plainly {rtn_error:.2%}", note)))
            row = dataclasses.replace(row, error=error, note=note)
        rows.append(row)
    return Summary(tuple(rows), (ERRORS_NOTE,) if part.outcomes else ())
