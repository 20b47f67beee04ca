"""bitsandbytes' NF4, whose blocks run over the flattened `[out, in]` matrix."""

import math

import numpy as np

from viva_jax.checkpoints.container import as_bytes
from viva_jax.checkpoints.documents import Fields, parse_json, require_json_size
from viva_jax.checkpoints.importers.layers import (
    Arrays,
    Layer,
    Pool,
    count_groups,
    read_finite,
    unpack_fields,
)
from viva_jax.formats.catalog import NORMAL_FLOAT
from viva_jax.weights.weight import FLOAT_DTYPES, Encoding

_STATE = "weight.quant_state.bitsandbytes__nf4"


def import_bitsandbytes(pool: Pool, config: Fields) -> None:
    if config.get("load_in_8bit", bool, False):
        raise config.refuse("load_in_8bit", "LLM.int8 is not supported, only 4-bit nf4")
    config.choice("bnb_4bit_quant_type", ("nf4",))
    for layer in pool.layers(_STATE, "weight.absmax"):
        _nf4_layer(layer)


def _nf4_layer(layer: Layer) -> None:
    packed = layer.take("weight", ("uint8", "int8", *FLOAT_DTYPES), (None, 1), (1, None))
    text = layer.take(_STATE, ("uint8",), (None,))
    where = f"{text.file}: tensor {text.name!r}"
    require_json_size(text.spec.nbytes, where)
    state = Fields(parse_json(text.read().tobytes(), where), where)
    state.choice("quant_type", ("nf4",), None)
    shape = state.list("shape", int)
    if len(shape) != 2 or min(shape) < 1 or -(-math.prod(shape) // 2) != packed.spec.nbytes:
        raise state.refuse("shape", f"{packed.name!r} holds {2 * packed.spec.nbytes:,} codes")
    columns, rows = shape
    block = _block_size(state, "blocksize")
    blocks = count_groups(rows * columns, block)
    table = layer.take("weight.quant_map", ("float32",), (16,))
    nested = "nested_offset" in state.values or layer.has("weight.nested_absmax")
    absmax = layer.take("weight.absmax", ("uint8",) if nested else ("float32",), (blocks,))
    if nested:
        outer_block, offset = _block_size(state, "nested_blocksize"), _offset(state)
        outer_table = layer.take("weight.nested_quant_map", ("float32",), (256,))
        outer_shape = (count_groups(blocks, outer_block),)
        outer_absmax = layer.take("weight.nested_absmax", ("float32",), outer_shape)
    # A block may straddle two outputs. Groups that divide both sizes never do.
    group_size = math.gcd(rows, block)

    def read_scales() -> np.ndarray:
        if not nested:
            return read_finite(absmax)
        outer = read_finite(outer_absmax)[np.arange(blocks) // outer_block]
        with np.errstate(over="ignore", invalid="ignore"):
            scales = read_finite(outer_table)[absmax.read()] * outer + offset
        if not np.isfinite(scales).all():
            raise outer_absmax.error("gives scales that overflow float32")
        return scales

    def read() -> Arrays:
        if not np.allclose(read_finite(table), NORMAL_FLOAT.values, rtol=0, atol=1e-7):
            raise table.error("is not the NF4 codebook")
        pairs = as_bytes(packed.read())
        codes = unpack_fields(pairs << 4 | pairs >> 4, 4)[: rows * columns]  # high nibble first
        scales = read_scales()[np.arange(0, rows * columns, group_size) // block]
        return {"codes": codes.reshape(shape).T, "scales": scales.reshape(columns, -1).T}

    dtype = layer.pool.dtype or state.choice("dtype", FLOAT_DTYPES)
    layer.add(rows, columns, Encoding(dtype, "nf4", None, group_size, "float32"), read)


def _block_size(state: Fields, key: str) -> int:
    return state.choice(key, tuple(2**power for power in range(4, 13)))


def _offset(state: Fields) -> np.float32:
    offset = state.get("nested_offset", float)
    if not abs(offset) <= float(np.finfo(np.float32).max):
        raise state.refuse("nested_offset", "it must be a finite float32")
    return np.float32(offset)
