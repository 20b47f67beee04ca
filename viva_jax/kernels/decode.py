"""Turning packed codes and scales into pairs of 16-bit floats, from a format's description."""

from viva_jax.formats.catalog import E4M3
from viva_jax.formats.elements import Codebook, Element, Integer, Minifloat
from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx.numbers import HALVES, Half, mask_or, mask_xor, permute_bytes
from viva_jax.kernels.ptx.program import Value, select, variable

# Every pair of codes, once for each lane, so that no two lanes ever meet in a bank.
TABLE_BYTES = 256 * 32 * 4


def decode_pair(
    element: Element,
    half: Half,
    word: Value,
    register: int,
    *,
    offset: Value | None,
    table: Value | None,
    rebias: bool,
) -> Value:
    """The unscaled values of the two codes of `word` that make up this MMA register.

    Args:
        element: What a code means.
        half: The type to decode to.
        word: Packed as `weights.layout` says.
        register: Which of the word's pairs.
        offset: From `zero_point_offsets`, if groups have zero points.
        table: The address that `fill_table` filled, for a codebook.
        rebias: False leaves a minifloat too small by `rebias_factor`, for its scale to mend.
    """
    if isinstance(element, Codebook):
        assert table is not None
        row = mask_or(word << 7 - 8 * register, 0xFF << 7, threads.lane_index() * 4)
        return memory.load(table + row)[0]
    if isinstance(element, Integer):
        return _integers(element, half, word >> element.bits * register, offset)
    tiny = _unbiased_minifloats(element, half, word, register)
    return half.multiply(tiny, half.twice(rebias_factor(element, half))) if rebias else tiny


def rebias_factor(element: Minifloat, half: Half) -> float:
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


def zero_point_offsets(half: Half, two_bytes: Value) -> list[Value]:
    """What `decode_pair` subtracts, for each of two zero points."""
    base = half.bits(2**half.mantissa_bits)
    return half.spread(permute_bytes(two_bytes, base, 0x5150))


def scales_as_float32(dtype: str, words: list[Value]) -> list[Value]:
    """Two neighbouring scales of any stored type."""
    if dtype == "float32":
        return words
    half = HALVES.get(dtype, HALVES["bfloat16"])
    return half.widen(_scale_pair(dtype, half, words))


def scales_as_pairs(dtype: str, half: Half, words: list[Value], factor: float) -> list[Value]:
    """Two neighbouring scales of any stored type, times `factor`, each twice in a word."""
    pair = _scale_pair(dtype, half, words)
    return half.spread(pair if factor == 1 else half.multiply(pair, half.twice(factor)))


def _scale_pair(dtype: str, half: Half, words: list[Value]) -> Value:
    if dtype == half.dtype:
        return words[0]
    if dtype == "float8_e4m3fn":
        tiny = _place_bytes(E4M3, half, permute_bytes(words[0], 0, 0x9180))
        return half.multiply(tiny, half.twice(rebias_factor(E4M3, half)))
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
