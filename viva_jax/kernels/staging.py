"""A weight on its way through shared memory: what a step copies, and how a warp reads it."""

import dataclasses
import functools

import jax.numpy as jnp

from viva_jax.kernels.decode import GroupDecoder
from viva_jax.kernels.product import Product, round_up
from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx.mma import Sparsity
from viva_jax.kernels.ptx.program import Int, Value, op
from viva_jax.weights.layout import BLOCK, TILE


@dataclasses.dataclass(frozen=True)
class Stream:
    """One leaf of a weight, seen as rows along the inputs, each with some bytes for every tile.

    Attributes:
        leaf: "codes", "metadata", "scales", "zeros", or "plain" for a plain weight.
        tile_bytes: Of one tile in one row.
        inputs_per_row: None if one row serves all inputs.
        rows: That a step copies.
        total_rows: Of one matrix.
        offset: Of its place in a stage.
        pitch: Bytes from row to row there.
    """

    leaf: str
    tile_bytes: int
    inputs_per_row: int | None
    rows: int
    total_rows: int
    offset: int
    pitch: int

    def row_of(self, input: Int) -> Int:
        return 0 if self.inputs_per_row is None else input // self.inputs_per_row


@dataclasses.dataclass(frozen=True)
class Staging:
    """The place of `blocks` blocks of `tiles` tiles of one weight in a stage."""

    product: Product
    tiles: int
    blocks: int
    pad_plain: bool = False  # keeps the rows of a transposing load in different banks

    @functools.cached_property
    def streams(self) -> dict[str, Stream]:
        p = self.product
        leaves: list[tuple[str, int, int | None, int]]
        if p.encoding is None:
            leaves = [("plain", 2 * TILE, 1, p.inputs)]
        else:
            leaves = [("codes", 4 * p.encoding.layout.words, BLOCK, p.blocks)]
        if p.sparse:
            leaves.append(("metadata", 128, BLOCK, p.blocks))
        if p.group_size:
            itemsize = jnp.dtype(p.scale_dtype).itemsize
            leaves.append(("scales", TILE * itemsize, p.group_size, p.groups))
        if p.zero_points:
            leaves.append(("zeros", TILE, p.group_size, p.groups))
        streams, offset = {}, 0
        for leaf, tile_bytes, per_row, total in leaves:
            rows = max(1, self.blocks * BLOCK // per_row) if per_row else 1
            pitch = self.tiles * tile_bytes + 16 * (leaf == "plain" and self.pad_plain)
            streams[leaf] = Stream(leaf, tile_bytes, per_row, rows, total, offset, pitch)
            offset += round_up(rows * pitch, 128)
        return streams

    @property
    def nbytes(self) -> int:
        return sum(round_up(s.rows * s.pitch, 128) for s in self.streams.values())

    @property
    def copied_bytes(self) -> int:
        return sum(s.rows * self.tiles * s.tile_bytes for s in self.streams.values())


def step_fits_groups(product: Product, blocks: int) -> bool:
    """Whether every step holds whole groups, or lies within one."""
    size, step = product.group_size, blocks * BLOCK
    return size is None or step % size == 0 or size % step == 0


class TileReader:
    """Reads one tile of a staged weight as left operands, loading each thing once.

    MMAs are counted from the start of the stage.
    """

    def __init__(self, staging: Staging, stage: Value, tile: Int, table: Value | None) -> None:
        self._product, self._streams = staging.product, staging.streams
        self._stage, self._tile, self._table = stage, tile, table
        self._lane = threads.lane_index()
        for name in ("_cores", "_metadata", "_decoder"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def operand(self, mma: int) -> list[Value]:
        """The four registers of an MMA: both halves of the tile, then both again further on."""
        if self._product.encoding is None:
            lane, pitch = self._lane, self._streams["plain"].pitch
            within = (lane // 16 * 8 + lane % 8) * pitch + lane // 8 % 2 * 16
            return memory.load_matrices(self._at("plain", 16 * mma, within), 4, transpose=True)
        return [self._register(2 * mma + i, half) for i in range(2) for half in range(2)]

    def sparsity(self, mma: int) -> Sparsity | None:
        if not self._product.sparse:
            return None
        block, selector = divmod(mma, self._product.mmas_per_block)
        return Sparsity(self._metadata(block), selector)

    def _register(self, index: int, half: int) -> Value:
        p = self._product
        assert p.encoding is not None
        per_block = 2 * p.mmas_per_block
        core, register = divmod(index % per_block, p.encoding.layout.registers)
        word = self._cores(index // per_block, core // 2)[core % 2 * 2 + half]
        if p.element is None:
            return word
        row = index * BLOCK // per_block // p.group_size if p.group_size else 0
        return self._decoder(row).pair(word, register, half)

    def _at(self, leaf: str, row: int, within: Value) -> Value:
        stream = self._streams[leaf]
        start = stream.offset + row * stream.pitch + self._tile * stream.tile_bytes
        return self._stage + within + start

    def _cores(self, block: int, pair: int) -> list[Value]:
        """Two neighbouring cores of each half, or the only one."""
        lane, half_bytes = self._lane, self._streams["codes"].tile_bytes // 2
        within = lane // 8 % 2 * half_bytes + lane % 8 * 16
        if half_bytes == 128:
            return memory.load_matrices(self._at("codes", block, within), 2)
        address = self._at("codes", block, within + lane // 16 * 128)
        return memory.load_matrices(address + 256 * pair, 4)

    def _metadata(self, block: int) -> Value:
        (word,) = memory.load(self._at("metadata", block, self._lane * 4))
        # Past the weight's edge the copy engine delivers zeros, which are no valid pattern.
        return op("max.u32", word, 0x44444444)

    def _two_channels(self, leaf: str, row: int) -> list[Value]:
        nbytes = self._streams[leaf].tile_bytes // 8
        return memory.load(self._at(leaf, row, self._lane // 4 * nbytes), nbytes)

    def _decoder(self, row: int) -> GroupDecoder:
        p = self._product
        scales = self._two_channels("scales", row) if p.group_size else None
        zeros = self._two_channels("zeros", row)[0] if p.zero_points else None
        return GroupDecoder(p, scales, zeros, self._table)
