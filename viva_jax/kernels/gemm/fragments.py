"""How a warp reads a staged weight as the left operands of its MMAs."""

import functools

from viva_jax.formats.elements import Integer
from viva_jax.kernels.gemm import dequantize_bytes
from viva_jax.kernels.gemm.dequantize import GroupDequantizer, scales_as_float32
from viva_jax.kernels.gemm.smem import StageLayout, Stream
from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx.mma import FIRST_TWO, Sparsity
from viva_jax.kernels.ptx.numbers import blend, permute_bytes
from viva_jax.kernels.ptx.program import Int, Value, op, select
from viva_jax.weights.layout import BLOCK, NIBBLE_ONES


class FragmentOffsets:
    """Where in a stage a thread reads its warp's first tile. Construct it before the main loop.

    Args:
        stage_layout: The weight's.
        tile: The warp's first, counted among those staged.
        table: The address that `dequantize.fill_table` fills, if the problem uses one.
    """

    def __init__(self, stage_layout: StageLayout, tile: Int, table: Value | None) -> None:
        self.stage_layout, self.first_tile, self.table = stage_layout, tile, table
        self.offsets = {
            leaf: threads.kept(self._offset(stream, tile) + stream.offset)
            for leaf, stream in stage_layout.streams.items()
        }
        if stage_layout.problem.sparse and stage_layout.problem.permutes_x:
            self.selector = threads.kept(dequantize_bytes.metadata_selector())
        if stage_layout.problem.sparse and stage_layout.problem.folded:
            self.in_first_half = threads.kept(threads.lane_index()) < 16
        if table is not None and not stage_layout.problem.eight_bit:
            self.table = threads.kept(table + threads.lane_index() * 4)  # the lane's own column

    def loader(self, stage: Value) -> "FragmentLoader":
        """For the weight that is staged at this address."""
        return FragmentLoader(self, stage)

    def _offset(self, stream: Stream, tile: Int) -> Value:
        lane = threads.lane_index()
        if stream.leaf == "plain":
            within = (lane // 16 * 8 + lane % 8) * stream.pitch + lane // 8 % 2 * 16
        elif stream.leaf == "codes" and self.stage_layout.problem.folded:
            # Matrices 0 to 2 are the stored quarters of a 3-bit run; half a core comes twice.
            part = stream.tile_bytes // 3 if stream.tile_bytes % 3 == 0 else stream.tile_bytes
            within = (lane // 8 * part + lane * 16 % part) % stream.tile_bytes
        elif stream.leaf == "codes":
            core = lane // 8 % 2 * (stream.tile_bytes // 2) + lane % 8 * 16
            within = core if stream.tile_bytes == 256 else core + lane // 16 * 128
        elif stream.leaf == "metadata":
            within = lane // 2 * 8 if self.stage_layout.problem.permutes_x else lane * 4
        elif (count := _rows_at_once(stream)) > 1:
            within = (lane // 8 * 2 + lane % 2) % count * stream.pitch
        else:
            within = lane // 4 * (stream.tile_bytes // 8)
        return within + tile * stream.tile_bytes


class FragmentLoader:
    """Reads one weight in one stage, loading each thing once.

    Tiles are counted from the warp's first, and MMAs from the start of the stage.
    """

    def __init__(self, offsets: FragmentOffsets, stage: Value) -> None:
        self._problem, self._streams = offsets.stage_layout.problem, offsets.stage_layout.streams
        self._offsets, self._stage = offsets, stage
        self._load = functools.cache(lambda *key: memory.load(self._at(*key[:-1]), key[-1]))
        for name in (
            "operand",
            "scales",
            "_cores",
            "_metadata",
            "_dequantizer",
            "_byte_rows",
            "_folded",
            "_sizes",
        ):
            setattr(self, name, functools.cache(getattr(self, name)))

    def operand(self, tile: int, mma: int) -> list[Value]:
        """The four registers of an MMA: both halves of the tile, then both again further on."""
        if self._problem.encoding is None:
            return memory.load_matrices(self._at("plain", tile, 16 * mma), 4, transpose=True)
        return [self._register(tile, 2 * mma + i, half) for i in range(2) for half in range(2)]

    def sparsity(self, tile: int, mma: int) -> Sparsity | None:
        if not self._problem.sparse:
            return None
        k_block, selector = divmod(mma, self._problem.mmas_per_k_block)
        return Sparsity(self._metadata(tile, k_block), selector)

    def scales(self, tile: int, mma: int) -> list[Value] | None:
        """The factors of the thread's two outputs for promoting an MMA, if it has any."""
        p = self._problem
        if not (p.eight_bit and p.group_size):
            return None
        row = mma * p.x_bytes_per_mma // p.group_size
        if p.folds_scales:
            return self._folded(tile, row // 4).largest()
        words = self._two_channels("scales", tile, row)
        return scales_as_float32(str(p.scale_dtype), words, row % 2 * 2)

    def load_codes(self, tile: int) -> None:
        """Starts now to load the stage's narrow codes, which `operand` would load as it goes."""
        for k_block in range(self._offsets.stage_layout.k_blocks):
            self._cores(tile, k_block, 0)

    def preload(self, tile: int) -> list[Value]:
        """Starts now the loads that the stage's 8-bit operands begin with.

        Returns all registers that then belong to this stage. Until the loader is used further,
        setting them to another's makes it read that one's stage.
        """
        p, words = self._problem, [self._stage]
        for k_block in range(self._offsets.stage_layout.k_blocks if p.element else 0):
            words += self._cores(tile, k_block, 0)
            words += self._load("metadata", tile, k_block, 8) if p.sparse else []
        for leaf in ["scales"] * p.folds_scales + ["zeros"] * p.zero_points:
            rows = range(0, self._streams[leaf].rows, 2)  # a word holds two
            words += [self._two_channels(leaf, tile, row)[0] for row in rows]
        return words

    def _register(self, tile: int, index: int, half: int) -> Value:
        p = self._problem
        assert p.encoding is not None
        per_block, per_word = 2 * p.mmas_per_k_block, 8 * p.x_itemsize // p.encoding.layout.pitch
        core, register = divmod(index % per_block, per_word)
        word = self._cores(tile, index // per_block, core // 2)[core % 2 * 2 + half]
        if p.element is None:
            return word
        row = index * BLOCK // per_block // p.group_size if p.group_size else 0
        if not p.eight_bit:
            return self._dequantizer(tile, row).pair(word, register, half)
        if p.element.bits == 8:
            return dequantize_bytes.paired(word)
        if not isinstance(p.element, Integer):
            return dequantize_bytes.minifloats(word, register, self._sizes(tile, row, half))
        zeros = None
        if p.zero_points:
            (pair,) = self._two_channels("zeros", tile, row)
            zeros = permute_bytes(pair, 0, 0x1111 * (row % 2 * 2 + half))
        return dequantize_bytes.integers(p, word, register, zeros)

    def _at(self, leaf: str, tile: int, row: int) -> Value:
        stream = self._streams[leaf]
        start = self._stage + self._offsets.offsets[leaf]
        return start + (row * stream.pitch + tile * stream.tile_bytes)

    def _cores(self, tile: int, k_block: int, pair: int) -> list[Value]:
        """Two neighbouring cores of each half, or the only one."""
        if self._problem.folded:
            return self._unfolded(self._at("codes", tile, k_block))
        count = 2 if self._streams["codes"].tile_bytes == 256 else 4
        return memory.load_matrices(self._at("codes", tile, k_block) + 256 * pair, count)

    def _unfolded(self, address: Value) -> list[Value]:
        """`_cores` for a folded layout. Dequantizing masks off what is left in the spare bits."""
        p = self._problem
        assert p.element is not None
        if p.element.bits == 2:
            (word,) = memory.load_matrices(address, 1)
            return [word, word >> 8]
        a, b, c, _ = memory.load_matrices(address, 4)
        last = blend(a >> 3, NIBBLE_ONES, blend(b >> 2, 2 * NIBBLE_ONES, c >> 1))
        if not p.sparse:
            return [a, c, b, last]
        return [select(self._offsets.in_first_half, *pair) for pair in ((a, b), (c, last))]

    def _metadata(self, tile: int, k_block: int) -> Value:
        if self._problem.permutes_x:
            word = dequantize_bytes.metadata(
                self._load("metadata", tile, k_block, 8), self._offsets.selector
            )
        else:
            (word,) = self._load("metadata", tile, k_block, 4)
        # Past the weight's edge TMA delivers zeros, which are no valid pattern.
        return op("max.u32", word, FIRST_TWO)

    def _two_channels(self, leaf: str, tile: int, row: int) -> list[Value]:
        stream = self._streams[leaf]
        count = _rows_at_once(stream)
        if count == 1:
            return self._load(leaf, tile, row, stream.tile_bytes // 8)
        return [self._byte_rows(leaf, tile, row - row % count, count)[row % count // 2]]

    def _byte_rows(self, leaf: str, tile: int, first: int, count: int) -> list[Value]:
        return memory.load_matrices(self._at(leaf, tile, first), count // 2, transpose=True)

    def _dequantizer(self, tile: int, row: int) -> GroupDequantizer:
        p = self._problem
        scales = self._two_channels("scales", tile, row) if p.group_size else None
        zeros = self._two_channels("zeros", tile, row)[0] if p.zero_points else None
        return GroupDequantizer(p, scales, zeros, self._offsets.table, byte=row % 2 * 2)

    def _folded(self, tile: int, run: int) -> dequantize_bytes.FoldedScales:
        """For four groups, or for the two of a stage that has no more."""
        assert self._offsets.table is not None
        exponents = [
            permute_bytes(self._two_channels("scales", tile, row)[0], 0, 0x4140 + row % 2 * 0x0202)
            for row in range(4 * run, min(4 * run + 4, self._streams["scales"].rows))
        ]
        return dequantize_bytes.FoldedScales(exponents, self._offsets.table)

    def _sizes(self, tile: int, row: int, half: int) -> list[Value]:
        return self._folded(tile, row // 4).sizes(row % 4, half)


def _rows_at_once(stream: Stream) -> int:
    """Where a scale or a zero point is a byte, one transposing load reads those of many groups.

    Each matrix is two rows in turns, so every lane of a quad gets a word with a pair from both.
    """
    return min(8, stream.rows) if stream.tile_bytes == 16 else 1
