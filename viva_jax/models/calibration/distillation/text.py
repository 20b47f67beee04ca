"""The text to distill on. Training would learn a few calibration windows by heart."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from viva_jax.models.architecture.attention import on_cpu
from viva_jax.models.architecture.decoder import Decoder
from viva_jax.models.calibration.mesh import from_hosts
from viva_jax.models.calibration.resume import Journal
from viva_jax.models.generation.loop import generate_tokens
from viva_jax.models.generation.sampling import make_sampler
from viva_jax.models.own_text import CALIBRATING
from viva_jax.planning.budget import MemoryBudget
from viva_jax.progress import Progress

# Prompts keep the text like the given one. They hold its tokens about so many times in all.
PASSES, SHORTEST_PROMPT = 2, 32
PRIOR_COUNT = 2  # of every token, so that chance alone steers little
# Calibration's windows get so many new ones each, up to so many tokens in all.
EXTENSION, ENOUGH_TO_CALIBRATE = 3, 2**16
# Sampling reads the whole KV cache for each token, so on a CPU short passages are cheaper.
CPU_PASSAGE_SIZE, CPU_PASSAGES = 256, 64
MOST_PASSAGES, CACHE_SHARE = 1024, 0.15  # of a device's memory


def extended_windows(
    model: Decoder,
    windows: np.ndarray,
    budget: float | None,
    mesh: Mesh,
    journal: Journal,
    progress: Progress,
) -> np.ndarray:
    """`windows`, shuffled among new ones of at most `budget` tokens, to calibrate on.

    Calibration fits a short text too closely, and training cannot undo the codes that it chose.
    """
    tokens = min(EXTENSION * windows.size, ENOUGH_TO_CALIBRATE - windows.size, budget or math.inf)
    count = int(tokens // (windows.shape[1] * mesh.size)) * mesh.size
    if count <= 0:
        return windows
    new = continued_windows(model, windows, count, mesh, journal, progress)
    return np.random.default_rng(0).permutation(np.concatenate([windows, new]))


def continued_windows(
    model: Decoder,
    windows: np.ndarray,
    count: int,
    mesh: Mesh,
    journal: Journal,
    progress: Progress,
) -> np.ndarray:
    """`count` new windows of like text: pieces of `windows`, each continued by the model.

    Hosts take turns at batches of passages, each of which has its own seed. They all write the
    first, which shows how the model strays from the given text.
    """
    length, config = windows.shape[1], model.config
    size, most = min(CPU_PASSAGE_SIZE, length), CPU_PASSAGES
    if not on_cpu():
        slot = 2 * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
        room = CACHE_SHARE * MemoryBudget.for_device().total_bytes
        fitting = int(from_hosts(room // (config.num_hidden_layers * slot * length), mesh).min())
        size, most = length, min(max(fitting, 1), MOST_PASSAGES)
    wanted = -(-count * length // size)
    given = max(min(max(PASSES * windows.size // wanted, SHORTEST_PROMPT), size // 4), 1)
    pieces = np.lib.stride_tricks.sliding_window_view(windows.ravel(), given)
    batches = -(-wanted // most)
    each = -(-wanted // batches)
    passages = np.zeros((batches, each, size), np.int32)
    host, hosts = (jax.process_index(), jax.process_count()) if mesh.is_multi_process else (0, 1)
    bias = np.zeros((1, config.vocab_size), np.float32)
    for index in (0, *range(1 + host, batches, hosts)):
        progress("Sampling text", index, batches)
        seed, entry = CALIBRATING.seed + 1 + index, f"sampled-{count}-{size}-{index}-of-{batches}"
        if journal.has(entry):
            passages[index] = journal.read(entry)
        else:
            starts = pieces[np.random.default_rng(seed).integers(len(pieces), size=each)]
            sampler = make_sampler(1.0, 1.0, seed)._replace(bias=jnp.asarray(bias))
            columns = generate_tokens(model, starts.tolist(), size - given, sampler)
            passages[index] = np.concatenate([starts, *columns], axis=1)
            journal.write(entry, passages[index])
        if not index:
            bias = steering(windows, passages[0, :, given:], config.vocab_size)
    progress("Sampling text", batches, batches)
    passages[0] *= host == 0
    return from_hosts(passages, mesh).max(0).ravel()[: count * length].reshape(count, length)


def steering(given: np.ndarray, written: np.ndarray, vocab_size: int) -> np.ndarray:
    """Biases for the logits, against tokens that are more frequent in `written` than in `given`.

    A model soon slips back into its own spelling, layout and language. No token is favoured, as
    that would tie the text to the few subjects of the given one.
    """
    size = min(given.size, written.size)
    wanted, found = (
        np.bincount(ids.ravel(), minlength=vocab_size) * (size / max(ids.size, 1)) + PRIOR_COUNT
        for ids in (given, written)
    )
    return np.minimum(np.log(wanted / found), 0).astype(np.float32)[None]
