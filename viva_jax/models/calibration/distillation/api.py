"""Distilling a decoder that is compressed already."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from viva_jax.models.architecture.block import Weights
from viva_jax.models.architecture.checks import as_windows
from viva_jax.models.architecture.decoder import Decoder, require_decoder
from viva_jax.models.calibration.distillation.curve import LossCurve
from viva_jax.models.calibration.distillation.settings import Settings
from viva_jax.models.calibration.distillation.text import continued_windows
from viva_jax.models.calibration.distillation.training import Training
from viva_jax.models.calibration.mesh import read_mesh, require_same_job, without_set_mesh
from viva_jax.models.calibration.resume import Journal
from viva_jax.models.text import calibration_windows
from viva_jax.nn.variables import unshared
from viva_jax.progress import Progress, read_progress
from viva_jax.weights.weight import CompressedWeight


@without_set_mesh
def distill(
    model: Decoder,
    original: Decoder,
    windows: ArrayLike | None = None,
    *,
    tokens: float | None = None,
    train: str | None = None,
    batch_size: int | None = None,
    rate: float = 1.0,
    sample: bool = True,
    mesh: Mesh | None = None,
    checkpoint: str | os.PathLike[str] | Journal | None = None,
    progress: Progress | None = None,
    report: Callable[[LossCurve], Any] | None = None,
) -> Decoder:
    """Returns a copy of a compressed decoder, trained to predict as its original does.

    It lowers the KL divergence, on text that the original writes. Encodings and sizes stay. If a
    held-out batch shows no gain, the copy is untrained, and a warning says so.

    Args:
        model: From `calibrate`, or from `load` with a recipe.
        original: The model that it was made from.
        windows: Token ids `[windows, length]`, whose pieces the original continues. By default
            it samples these too.
        tokens: The budget, which is rounded up to whole batches. By default 256 windows on a CPU,
            and elsewhere from 16.8 million tokens for a small model to one million for a large one.
        train: "all" for codes, scales and norms, at 18 bytes a weight with the original. "scales"
            leaves the codes compressed. By default it is "all" where the devices have room, and
            the budget is long enough for a code to change.
        batch_size: The windows of a step, a multiple of the mesh's devices. By default as many as
            leave 400 steps, up to 16,384 tokens.
        rate: Multiplies the learning rate of the codes.
        sample: False trains on `windows` themselves, over and over if need be.
        mesh: Its devices split each batch, both models' blocks and the optimizer's state. If it
            spans several hosts, each holds both models and makes the same call.
        checkpoint: A folder for the text and for the state of training. The same call goes on from
            them after an interruption, and removes them when it is done.
        progress: Called with a description, the steps done, and their number.
        report: Called with the `LossCurve`, which has a `plot`; `print` will do.

    Raises:
        ValueError: If the models differ in architecture, `model` is not compressed, or the loss is
            not finite.
        OSError: If the checkpoint cannot be written.
    """
    require_decoder(model)
    require_decoder(original, "original")
    settings = Settings(tokens, train, batch_size, rate, sample, report)
    config, progress = original.config, read_progress(progress)
    for name, own in vars(model.config).items():
        if name != "tie_word_embeddings" and own != getattr(config, name):
            raise ValueError(f"model has {name}={own}, but original has {getattr(config, name)}")
    student, teacher = model.tensors(), original.tensors()
    if not any(isinstance(w, CompressedWeight) and ".layers." in n for n, w in student.items()):
        raise ValueError("no block of model is compressed; it comes first, and then its original")
    devices = read_mesh(mesh, (model, original))
    settings.require_fits(devices)
    with Journal.of(checkpoint) as journal:
        if windows is None:
            windows = calibration_windows(original, progress=progress)
        ids = as_windows(config, windows)
        require_same_job(devices, ids, settings.identity)
        journal.begin("distillation", config, student, teacher, ids, settings.identity)
        trained = distill_tensors(student, original, ids, settings, devices, journal, progress)
        return twin(model, student | trained)


def distill_tensors(
    student: Weights,
    original: Decoder,
    windows: np.ndarray,
    settings: Settings,
    mesh: Mesh,
    journal: Journal,
    progress: Progress,
) -> dict[str, Any]:
    """Returns those of the student's tensors that training changes."""
    schedule = settings.schedule(student, windows.shape[1], mesh)
    held = schedule.batch_size
    if settings.sample:
        count = (schedule.steps + 1) * held
        windows = continued_windows(original, windows, count, mesh, journal, progress)
    elif len(windows) <= held:
        raise ValueError(f"sample=False needs more than the {held} windows that are held out")
    training = Training(original.config, student, original.tensors(), schedule, mesh)
    trained, curve = training.run(windows[:-held], windows[-held:], journal, progress)
    if settings.report is not None:
        settings.report(curve)
    if curve.after < curve.before:
        return trained
    advice = "try more tokens, or a lower rate"
    warnings.warn(f"{curve}, so the training was dropped; {advice}", stacklevel=3)
    return {}


def twin(model: Decoder, tensors: Weights) -> Decoder:
    """A decoder with other tensors, which computes in the same types."""
    by_default = model.dtype == "float32" and model.model.embed_tokens.compute_dtype is None
    # Every plain array is copied: one that `device_put` returned may alias the original's.
    tensors = unshared(tensors, tensors)
    result = Decoder(model.config, tensors, dtype=None if by_default else model.dtype)
    result.source = model.source
    return result
