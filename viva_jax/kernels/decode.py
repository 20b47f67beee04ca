"""Turning packed codes and scales into pairs of 16-bit floats, from a format's description."""

from viva_jax.formats.catalog import E4M3
from viva_jax.formats.elements import Codebook, Element, Integer, Minifloat
from viva_jax.kernels.product import Product
from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx.numbers import HALVES, Half, mask_or, mask_xor, permute_bytes
from viva_jax.kernels.ptx.program import Int, Value, select, variable

# Every pair of codes, once for each lane, so that no two lanes ever meet in a bank.
TABLE_BYTES = 256 * 32 * 4


def headroom(product: Product) -> float:
    """Above 1 if decoded weights are too small by this factor, which the epilogue restores.

    Codes that are merely masked or moved make subnormal bfloat16 values. One multiplication can
    then both scale them and undo that, provided that its factor stays finite. For integer codes
    this holds for scales below 2 ** 34, and products below 2 ** -86 lose bits.
    """
    if product.dtype != "bfloat16":
        return 1
    if isinstance(product.element, Integer) and not product.zero_points:
        return 2.0**40 if product.group_size else 2.0**8
    narrow_scales = product.group_size and product.scale_dtype == "float8_e4m3fn"
    return 2.0**8 if narrow_scales and isinstance(product.element, Minifloat) else 1


class GroupDecoder:
    """Decodes one group of inputs, for the two outputs of a tile that a thread serves.

    Args:
        product: Says what the codes mean, and which type to decode them to.
        scales: The two scales as they are stored; None if the epilogue applies them.
        zeros: The two zero points in a word, if there are any.
        table: The address that `fill_table` filled, for a codebook.
    """

    def __init__(
        self, product: Product, scales: list[Value] | None, zeros: Value | None, table: Value | None
    ) -> None:
        self._element, self._half = product.element, HALVES[product.dtype]
        self._headroom, self._table = headroom(product), table
        self._scales = None
        if scales is not None:
            self._scales = _scale_pair(str(product.scale_dtype), self._half, scales)
        self._multiples: dict[float, list[Value]] = {}
        self._offsets: list[Value] | list[None] = [None, None]
        if zeros is not None:
            base = self._half.bits(2**self._half.mantissa_bits)
            self._offsets = self._half.spread(permute_bytes(zeros, base, 0x5150))

    def pair(self, word: Value, register: int, output: int) -> Value:
        """The scaled values of the two codes in `word` that make up this MMA register."""
        element, half, factor = self._element, self._half, 1.0
        if isinstance(element, Codebook):
            assert self._table is not None
            row = mask_or(word << 7 - 8 * register, 0xFF << 7, threads.lane_index() * 4)
            values = memory.load(self._table + row)[0]
        elif isinstance(element, Minifloat):
            values, factor = (
                _unbiased_minifloats(element, half, word, register),
                _rebias(element, half),
            )
            if self._headroom == 1 and self._scales is not None:
                values, factor = half.multiply(values, half.twice(factor)), 1.0
        elif self._headroom > 1:
            return self._subnormal_integers(word, register, output)
        else:
            assert element is not None
            values = _integers(
                element, half, word >> element.bits * register, self._offsets[output]
            )
        if self._scales is None and factor == 1:
            return values
        return half.multiply(values, self._scale_times(factor, output))

    def _subnormal_integers(self, word: Value, register: int, output: int) -> Value:
        # The low byte of a bfloat16 counts steps of its smallest value, so a code there needs only
        # a mask. The zero is a power of two, so its product with the scale is exact.
        element, half = self._element, self._half
        assert isinstance(element, Integer)
        byte, start = divmod(element.bits * register, 8)
        middle, mask = 2 ** (element.bits - 1), (2**element.bits - 1 << start) * 0x10001
        codes = mask_xor(word >> 8 * byte, mask, (middle - element.zero << start) * 0x10001)
        unit = 2.0 ** (half.bias + half.mantissa_bits - 1 - start)
        return half.multiply_add(
            codes, self._scale_times(unit, output), self._scale_times(-middle, output)
        )

    def _scale_times(self, factor: float, output: int) -> Int:
        half, factor = self._half, factor / self._headroom
        if self._scales is None:
            return half.twice(factor)
        if factor not in self._multiples:
            pair = self._scales if factor == 1 else half.multiply(self._scales, half.twice(factor))
            self._multiples[factor] = half.spread(pair)
        return self._multiples[factor][output]


def _rebias(element: Minifloat, half: Half) -> float:
    return 2.0 ** (half.bias - element.bias)


def _integers(element: Integer, half: Half, word: Value, offset: Value | None) -> Value:
    # In the binade from `base` up floats are one apart, so or-ing bits into `base` adds them.
    base, mask, sign = 2**half.mantissa_bits, 2**element.bits - 1, 2 ** (element.bits - 1)
    if element.zero:
        shifted = mask_or(word, mask * 0x10001, half.twice(base))
        return half.subtract(shifted, half.twice(base + element.zero) if offset is None else offset)
    if element.bits <= half.mantissa_bits:  # flipping the sign bit adds `sign` to the value
        shifted = mask_xor(word, mask * 0x10001, half.twice(base + sign))
        return half.subtract(shifted, half.twice(base + sign))
    # bfloat16 has room for seven bits. The eighth lands on the exponent, and turns 128 into 256.
    low = mask_or(word, (sign - 1) * 0x10001, half.twice(base))
    return half.subtract(low, mask_or(word, sign * 0x10001, half.twice(base)))


def _unbiased_minifloats(element: Minifloat, half: Half, word: Value, register: int) -> Value:
    """Moves the fields into place, which leaves only the exponent's bias wrong."""
    bits, place = element.bits, half.mantissa_bits - element.mantissa_bits
    magnitude = (2 ** (bits - 1) - 1 << place) * 0x10001
    if bits == 8:
        return _place_bytes(element, half, permute_bytes(word, 0, 0xA280 + 0x1111 * register))
    start = bits * register
    if place + bits > 16 - bits:
        return mask_or(word << 16 - bits - start, 0x80008000, (word << place - start) & magnitude)
    # One multiplication makes two copies of a code: one for the magnitude, one for the sign.
    word, start = word >> start // 8 * 8, start % 8
    codes = word & (2**bits - 1 << start) * 0x10001
    return codes * (2 ** (place - start) + 2 ** (16 - bits - start)) & (magnitude | 0x80008000)


def _place_bytes(element: Minifloat, half: Half, sign_extended: Value) -> Value:
    place = half.mantissa_bits - element.mantissa_bits
    return (sign_extended << place) & (0x8000 | 0x7F << place) * 0x10001


def scales_as_float32(dtype: str, words: list[Value]) -> list[Value]:
    """Two neighbouring scales of any stored type."""
    if dtype == "float32":
        return words
    half = HALVES.get(dtype, HALVES["bfloat16"])
    return half.widen(_scale_pair(dtype, half, words))


def _scale_pair(dtype: str, half: Half, words: list[Value]) -> Value:
    if dtype == half.dtype:
        return words[0]
    if dtype == "float8_e4m3fn":
        tiny = _place_bytes(E4M3, half, permute_bytes(words[0], 0, 0x9180))
        return half.multiply(tiny, half.twice(_rebias(E4M3, half)))
    if dtype == "float8_e8m0fnu" and half.dtype == "bfloat16":
        # NaN becomes infinity, which the zero codes of such a group turn into NaN again.
        return permute_bytes(words[0], 0, 0x4140) << 7
    return half.pack(*scales_as_float32(dtype, words))


def fill_table(element: Element | None, half: Half, table: Value, thread_count: int) -> None:
    """The block's first `thread_count` threads write the values of every byte of two codes."""
    assert isinstance(element, Codebook)
    thread, own = threads.thread_index(), variable(0)
    for code, value in enumerate(element.values):
        own = select((thread % 16).equals(code), half.bits(value), own)
    for first in range(0, TABLE_BYTES // 16, thread_count):
        piece = thread + first
        byte = piece // 8
        low, high = threads.shuffle(own, byte % 16), threads.shuffle(own, byte // 16)
        pair = permute_bytes(low, high, 0x5410)
        memory.store(table + piece * 16, [pair] * 4, 16, where=piece < TABLE_BYTES // 16)
