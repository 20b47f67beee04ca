"""The token windows that a decoder is measured or calibrated on."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from viva_jax.arguments import read_count
from viva_jax.checkpoints.documents import parse_json, read_text
from viva_jax.models.checks import require_context, token_array
from viva_jax.models.config import Config
from viva_jax.models.decoder import Decoder, require_decoder
from viva_jax.models.decoding import token_blocks
from viva_jax.models.progress import Progress, read_progress
from viva_jax.models.sampling import make_sampler
from viva_jax.models.tokenizer import Tokenizer, require_tokenizer

WINDOWS, WINDOW_SIZE, SAMPLED_WINDOW_SIZE = 16, 512, 128
CALIBRATION_WINDOWS = 32
# `compare` samples with seed 0, and a model must not be judged on its calibration text.
SAMPLING_SEED = 1
# Far more than a token takes on average, so that only the start of a large file is tokenized.
CHARACTERS_A_TOKEN = 16
# Sampling reads the whole KV cache for each token, so short passages are cheaper than windows.
PASSAGE_SIZE, PASSAGES_AT_ONCE = 256, 64


def calibration_windows(
    model: Decoder,
    file: str | os.PathLike[str] | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    windows: int = CALIBRATION_WINDOWS,
    window_size: int | None = None,
    progress: Progress | None = None,
) -> np.ndarray:
    """Returns token ids `[windows, window_size]` for `calibrate`.

    Args:
        model: From `load`.
        file: Plain text, or JSON Lines whose "text" fields are joined by blank lines. The windows
            are cut from its start. With no file, the model samples its own text.
        tokenizer: Needed for a file.
        windows: How many windows to make.
        window_size: The tokens in each; by default 512, or the model's context if that is less.
        progress: Called with a description, the tokens sampled, and their number.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If it is too short, or a line of JSON Lines has no "text".
    """
    require_decoder(model)
    context = model.config.max_position_embeddings
    size = min(WINDOW_SIZE, context) if window_size is None else window_size
    if file is None:
        return sample_windows(
            model, count=windows, size=size, seed=SAMPLING_SEED, progress=progress
        )
    _require_sizes(windows, size)
    require_context(model.config, size)
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"file must be a path, not a {type(file).__name__}")
    text, tokenizer = _text_of(Path(file).expanduser()), require_tokenizer(tokenizer)
    start = text[: (windows * size + 64) * CHARACTERS_A_TOKEN]
    if len(start) < len(text):
        enough = len(tokenizer.encode(start, add_special_tokens=False)) >= windows * size + 64
        text = start if enough else text
    return token_windows(tokenizer, text, count=windows, size=size, name=str(file))


def token_windows(
    tokenizer: Tokenizer | None, text: Any, *, count: int, size: int, name: str = "the text"
) -> np.ndarray:
    """The first `count` windows of `size` tokens, from a string or a sequence of ids."""
    _require_sizes(count, size)
    if isinstance(text, str):
        tokenizer = require_tokenizer(tokenizer)
        text = np.array(tokenizer.encode(text, add_special_tokens=False), np.int32)
    if len(text) < count * size:
        fit = f"{len(text) // size} windows or fewer" if len(text) >= size else "smaller windows"
        raise ValueError(
            f"{name} has {len(text):,} tokens, but {count} windows of {size} need "
            f"{count * size:,}; give a longer text" + (f", or use {fit}" if len(text) > 1 else "")
        )
    return np.asarray(text)[: count * size].reshape(count, size)


def sample_windows(
    model: Decoder,
    *,
    count: int = WINDOWS,
    size: int | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> np.ndarray:
    """Token ids `[count, size]` that the model draws from its own distribution."""
    config, progress = model.config, read_progress(progress)
    size = min(SAMPLED_WINDOW_SIZE, config.max_position_embeddings) if size is None else size
    _require_sizes(count, size)
    require_context(config, size)
    known = (config.bos_token_id, *config.eos_token_id, 0)
    first = next(token for token in known if token is not None and 0 <= token < config.vocab_size)
    columns = [np.full((count, 1), first, np.int32)]
    for block in token_blocks(model, columns[0].tolist(), size - 1, make_sampler(1.0, 1.0, seed)):
        columns.append(block)
        progress("Sampling text", sum(c.shape[1] for c in columns), size)
    return np.concatenate(columns, axis=1)


def continued_windows(
    model: Decoder, windows: np.ndarray, count: int, progress: Progress
) -> np.ndarray:
    """`count` new windows of like text: pieces of `windows`, each continued by the model."""
    length = windows.shape[1]
    size, generator = min(PASSAGE_SIZE, length), np.random.default_rng(SAMPLING_SEED)
    pieces = np.lib.stride_tricks.sliding_window_view(windows.ravel(), max(1, size // 4))
    wanted = -(-count * length // size)
    batches, passages = -(-wanted // PASSAGES_AT_ONCE), []
    for index in range(batches):
        progress("Sampling text", index, batches)
        starts = generator.choice(pieces, -(-wanted // batches))
        sampler = make_sampler(1.0, 1.0, SAMPLING_SEED + 1 + index)
        blocks = token_blocks(model, starts.tolist(), size - starts.shape[1], sampler)
        passages.append(np.concatenate([starts, *blocks], axis=1))
    progress("Sampling text", batches, batches)
    return np.ravel(passages)[: count * length].reshape(count, length)


def as_windows(config: Config, batches: Any, name: str = "windows") -> np.ndarray:
    """Checks token ids `[windows, length]`, or batches of them, and joins them."""
    if isinstance(batches, str | os.PathLike) or not isinstance(batches, Iterable):
        raise TypeError(
            f"{name} must be token ids [windows, length], not a {type(batches).__name__}; "
            "viva_jax.models.calibration_windows makes them from a file"
        )
    if hasattr(batches, "shape"):
        batches = [token_array(batches, name, config, rank=2)]
    pieces = [np.atleast_2d(token_array(_ids_of(batch), name, config)) for batch in batches]
    shapes = sorted({piece.shape[1:] for piece in pieces})
    if len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
        raise ValueError(
            f"{name} must be [batch, length] with one length, but rows have the shapes "
            f"{', '.join(str(list(shape)) for shape in shapes[:4])}; cut equal windows"
        )
    if not any(piece.size for piece in pieces):
        raise ValueError(f"there are no tokens in {name}")
    require_context(config, shapes[0][0])
    return np.concatenate(pieces)


def _require_sizes(count: int, size: int) -> None:
    read_count("the number of windows", count)
    read_count("the window size", size, least=2)


def _ids_of(batch: Any) -> Any:
    """A batch may be the decoder's arguments, as it may for any model."""
    if isinstance(batch, dict) and list(batch) == ["input_ids"]:
        return batch["input_ids"]
    return batch[0] if isinstance(batch, tuple) and len(batch) == 1 else batch


def _text_of(file: Path) -> str:
    text = read_text(file)
    if file.suffix.lower() not in (".jsonl", ".ndjson") and not _starts_as_json_lines(text):
        return text
    documents = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            record = parse_json(line, f"{file}, line {number},")
            if not isinstance(record.get("text"), str):
                raise ValueError(
                    f'{file}, line {number}, needs a "text" field that holds a string; '
                    f"its fields are {', '.join(list(record)[:8]) or 'none'}"
                )
            documents.append(record["text"])
    return "\n\n".join(documents)


def _starts_as_json_lines(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False
