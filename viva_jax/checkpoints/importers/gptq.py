"""GPTQ and AWQ, which both keep `qweight`, `qzeros` and `scales`, packed in different orders."""

import functools
import warnings

import numpy as np

from viva_jax.checkpoints.documents import Fields
from viva_jax.checkpoints.importers.layers import (
    Arrays,
    Layer,
    Pool,
    count_groups,
    read_finite,
    read_permutation,
    unpack_fields,
)
from viva_jax.checkpoints.importers.scales import read_group_size
from viva_jax.weights.weight import FLOAT_DTYPES, Encoding

_WORDS = ("int32", "uint32")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def import_gptq(pool: Pool, config: Fields) -> None:
    keys = [key for key in ("checkpoint_format", "format") if config.values.get(key) is not None]
    versions = {config.choice(key, ("gptq", "gptq_v2")) for key in keys}
    if len(versions) > 1:
        raise config.refuse("format", f"checkpoint_format={config.values[keys[0]]!r} disagrees")
    if config.get("is_marlin_format", bool, False):
        raise config.refuse("is_marlin_format", "Marlin's layout is not supported")
    if config.values.get("dynamic"):
        raise config.refuse("dynamic", "settings that differ by layer are not supported")
    read_layer = functools.partial(
        _gptq_layer,
        bits=config.choice("bits", (4, 8)),
        group_size=read_group_size(config, "group_size"),
        offset=0 if "gptq_v2" in versions else 1,
        symmetric=config.get("sym", bool, False),
        shuffled=config.get("desc_act", bool, False) > config.get("static_groups", bool, False),
    )
    for layer in pool.layers("qweight", "qzeros"):
        read_layer(layer)


def import_awq(pool: Pool, config: Fields) -> None:
    # Files from before transformers took AWQ up spell two keys differently.
    config.choice("w_bit" if "w_bit" in config.values else "bits", (4,))
    key = "q_group_size" if "q_group_size" in config.values else "group_size"
    group_size = read_group_size(config, key)
    for key in ("version", "format", "checkpoint_format"):
        config.choice(key, ("gemm",), None)
    config.choice("zero_point", (True,), None)
    if config.get("backend", str, "").lower().replace("_", "-") == "llm-awq":
        raise config.refuse("backend", "only AutoAWQ's GEMM layout is supported")
    for layer in pool.layers("qweight", "qzeros"):
        _awq_layer(layer, group_size)


def _gptq_layer(
    layer: Layer, *, bits: int, group_size: int | None, offset: int, symmetric: bool, shuffled: bool
) -> None:
    per_word, middle = 32 // bits, 1 << (bits - 1)
    qweight = layer.take("qweight", _WORDS, (None, None))
    rows, columns = qweight.spec.shape[0] * per_word, qweight.spec.shape[1]
    groups = count_groups(rows, group_size)
    scales = layer.take("scales", FLOAT_DTYPES, (groups, columns))
    qzeros = layer.take("qzeros", _WORDS, (groups, -(-columns // per_word)))
    g_idx = None
    if shuffled or layer.has("g_idx"):
        g_idx = layer.take("g_idx", ("int32", "int64"), (rows,))

    def read() -> Arrays:
        order = None if g_idx is None else read_permutation(g_idx, group_size)
        # Each byte of a word is an input, or two. Moving whole rows keeps this fast.
        lanes = qweight.read().view(np.uint8).reshape(-1, columns, 4).swapaxes(1, 2)
        codes = np.ascontiguousarray(lanes).reshape(-1, columns)
        if bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=1).reshape(rows, columns)
        zeros = unpack_fields(qzeros.read(), bits)[:, :columns] + np.uint8(offset)
        centred = bool((zeros == middle).all())
        if bits == 8:
            if not centred:
                raise qzeros.error("holds zero points other than 128; int8 must be symmetric")
            codes ^= 0x80
        elif symmetric and not centred:
            warnings.warn(
                f"{qzeros.file}: the config says sym=true, but the qzeros are not all 8 when read "
                f"as GPTQ v{2 - offset}; they are used as stored, so check its checkpoint_format",
                stacklevel=2,
            )
        return {
            "codes": codes if order is None else codes[order],
            "scales": read_finite(scales),
            "zeros": None if bits == 8 or (symmetric and centred) else zeros,
            "permutation": order,
        }

    encoding = Encoding(layer.dtype(scales), f"int{bits}", None, group_size, scales.spec.dtype.name)
    layer.add(rows, columns, encoding, read)


def _awq_layer(layer: Layer, group_size: int | None) -> None:
    qweight = layer.take("qweight", _WORDS, (None, None))
    rows, words = qweight.spec.shape
    groups = count_groups(rows, group_size)
    scales = layer.take("scales", FLOAT_DTYPES, (groups, 8 * words))
    qzeros = layer.take("qzeros", _WORDS, (groups, words))

    def outputs(packed: np.ndarray) -> np.ndarray:
        nibbles = unpack_fields(packed, 4).reshape(len(packed), words, 8)
        return nibbles.take(_AWQ_ORDER, axis=-1).reshape(len(packed), -1)

    def read() -> Arrays:
        codes, zeros = outputs(qweight.read()), outputs(qzeros.read())
        return {"codes": codes, "scales": read_finite(scales), "zeros": zeros}

    encoding = Encoding(layer.dtype(scales), "int4", None, group_size, scales.spec.dtype.name)
    layer.add(rows, 8 * words, encoding, read)
