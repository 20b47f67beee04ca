"""Writing a decoder to a folder: in our own form, or in one that other tools serve."""

import dataclasses
import itertools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from viva_jax.checkpoints import exporting
from viva_jax.checkpoints.atomic import Writer, write_files
from viva_jax.checkpoints.container import read_header
from viva_jax.checkpoints.native import FORMAT, TreeWriter
from viva_jax.checkpoints.saving import as_path
from viva_jax.checkpoints.sources import CONFIG, INDEX, OWN_WEIGHTS, WEIGHTS, Source
from viva_jax.models.config import STAGES, Config, block_prefix
from viva_jax.models.decoder import Decoder, require_decoder
from viva_jax.weights.recipe import Recipe, encoding_of

EXPORT_FORMATS = ("compressed-tensors",)
ANY_OTHER = "viva_jax.save stores any other"
COMPANIONS = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"),
    "generation_config.json",
)


def save(path: str | os.PathLike[str], model: Decoder) -> None:
    """Writes a folder that `load` opens: the weights bit for bit, the config and the tokenizer.

    Nothing is replaced until every file is written in full.

    Raises:
        OSError: If the folder cannot be written, or holds a model that another tool wrote.
    """
    require_decoder(model, advice=ANY_OTHER)
    folder, writer = check_destination(path), TreeWriter.of_named(model.named_weights)
    config = _config_of(model) | {"quantization_config": {"quant_method": FORMAT}}
    _write(folder, OWN_WEIGHTS, writer, config, _companions(model))


def export(
    path: str | os.PathLike[str], model: Decoder, *, format: str = "compressed-tensors"
) -> None:
    """Writes a folder that transformers and vLLM open, with no requantizing.

    Raises:
        ValueError: Before anything is written, for a weight that the format cannot hold.
        OSError: As `save` does.
    """
    _require_format(format)
    require_decoder(model, advice=ANY_OTHER)
    folder, expected = check_destination(path), model.config.tensor_shapes()

    def weights() -> Iterator[tuple[str, Any]]:
        for name, weight in model.named_weights():
            if name in expected or not name.endswith(".bias"):
                yield name, weight
            elif jnp.any(weight):  # AutoGPTQ adds biases of zero, which can go
                raise ValueError(f"cannot export {name}: the model's config has no place for it")

    writer = exporting.ExportWriter(weights)
    _warn_unless_joinable(model.config, writer)
    _write(folder, WEIGHTS, writer, _config_of(model) | writer.config(), _companions(model))


def check_exportable(
    config: Config, recipes: Mapping[str, Recipe], format: str = "compressed-tensors"
) -> None:
    """Refuses now what `export` would refuse for the recipe of each tensor, by name."""
    _require_format(format)
    shapes = dataclasses.replace(config, tie_word_embeddings=False).tensor_shapes()
    for name, recipe in recipes.items():
        encoding = encoding_of(recipe, jnp.float32)
        if encoding.format is not None:
            exporting.Scheme.of(name, encoding, shapes[name][0], recipe.symmetric)


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Refuses a folder that cannot be written, or whose model we did not write."""
    folder = as_path(path)
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write a model to {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write a model to {folder}: {nearest} is read-only")
    exported = (folder / WEIGHTS).exists() and _is_export(folder / WEIGHTS)
    ours = {WEIGHTS, CONFIG} if exported else {CONFIG} if (folder / OWN_WEIGHTS).exists() else set()
    for name in (WEIGHTS, INDEX, CONFIG):
        if name not in ours and (folder / name).exists():
            raise FileExistsError(
                f"{folder} holds a {name} that viva-jax did not write, which would be lost; "
                "choose another folder"
            )
    return folder


def _require_format(format: str) -> None:
    if format not in EXPORT_FORMATS:
        raise ValueError(f"unknown export format {format!r}; choose {', '.join(EXPORT_FORMATS)}")


def _warn_unless_joinable(config: Config, writer: exporting.ExportWriter) -> None:
    """vLLM joins q, k and v, and gate and up, and keeps one scheme and NVFP4 scale for each."""
    for index, layers in itertools.product(range(config.num_hidden_layers), STAGES.values()):
        names = [block_prefix(index) + layer for layer in layers]
        if not writer.can_join(f"{name}.weight" for name in names):
            warnings.warn(
                f"{', '.join(names)} differ in their recipe or their NVFP4 global scale; "
                "transformers reads them exactly, but vLLM, which joins them, needs them alike",
                stacklevel=3,
            )
            return


def _is_export(file: Path) -> bool:
    try:
        return read_header(file)[1] == exporting.METADATA
    except ValueError:
        return False


def _config_of(model: Decoder) -> dict[str, Any]:
    tied, dtype = model.lm_head is None, model.model.embed_tokens.embedding.get_value().dtype.name
    return dataclasses.replace(model.config, tie_word_embeddings=tied, dtype=dtype).to_dict()


def _write(
    folder: Path, name: str, writer: Writer, config: dict[str, Any], companions: dict[str, bytes]
) -> None:
    # The config comes last, so that a folder that has one is complete.
    small = companions | {CONFIG: json.dumps(config, indent=2).encode() + b"\n"}
    write_files({folder / name: writer} | {folder / n: _bytes(data) for n, data in small.items()})
    (folder / (WEIGHTS if name == OWN_WEIGHTS else OWN_WEIGHTS)).unlink(missing_ok=True)


def _bytes(data: bytes) -> Writer:
    return lambda stream: stream.write(data)


def _companions(model: Decoder) -> dict[str, bytes]:
    """The tokenizer and generation settings of the model's source."""
    if model.source is None:
        return {}
    try:
        source = Source(*model.source)
        files = {name: file.read_bytes() for name in COMPANIONS if (file := source.find(name))}
        problem = source.unreachable and f"the hub is out of reach{source.unreachable}"
    except OSError as error:
        files, problem = {}, str(error)
    if problem:
        warnings.warn(f"the folder may lack the model's tokenizer files: {problem}", stacklevel=3)
    return files
