"""What the PTX instructions that touch only registers do, for many warps at once, in NumPy.

A register is an int64 array with the unsigned bits of each thread. Approximate instructions are
exact here, and an MMA sums in float64.
"""

import functools

import jax.numpy as jnp
import numpy as np

WORD = 0xFFFFFFFF
TYPES = {"bf16": jnp.bfloat16, "f16": np.float16, "e4m3": jnp.float8_e4m3fn, "s8": np.int8}
TYPES |= {"f32": np.float32, "s32": np.int32, "u8": np.uint8}


def values(words, kind):
    """The numbers in each word, along a new last axis."""
    return np.asarray(words, np.int64).astype(np.uint32)[..., None].view(TYPES[kind]).astype(float)


def words(numbers, kind):
    """The inverse of `values`, which rounds."""
    return np.int64(np.ascontiguousarray(numbers.astype(TYPES[kind])).view(np.uint32)[..., 0])


def signed(word):
    return word.astype(np.int32).astype(np.int64)


def _by_warp(word):
    return word.reshape(-1, 32)


def _shuffle(word, lanes):
    return np.take_along_axis(_by_warp(word), _by_warp(lanes), 1).ravel()


def _lanes(like):
    return np.arange(len(like)) % 32


def _lop3(a, b, c, table):
    rows = (i for i in range(8) if table[0] >> i & 1)
    return sum((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows)


def _prmt(low, high, selector):
    def byte(nibble):
        chosen = (low | high << 32) >> 8 * (nibble & 7) & 255
        return np.where(nibble & 8, 255 * (chosen >> 7), chosen)

    return sum(byte(selector >> 4 * i & 15) << 8 * i for i in range(4))


def _transpose(word):
    matrices = word.astype(np.uint32).view(np.uint16).reshape(-1, 8, 8)
    return np.int64(np.ascontiguousarray(matrices.mT).view(np.uint32).ravel())


def _pair(kind, high, low):
    pair = np.concatenate([values(low, "f32"), values(high, "f32")], -1)
    if kind == "e4m3":
        return words(np.pad(np.clip(pair, -448, 448), [(0, 0), (0, 2)]), kind)
    return words(pair, kind)


def _pack_bytes(a, b, c):
    return (
        c << 16 | (np.clip(signed(a), -128, 127) & 255) << 8 | np.clip(signed(b), -128, 127) & 255
    )


_ON_BITS = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mad.wide": lambda a, b, c: a * b + c,
    "div": np.floor_divide,
    "rem": np.remainder,
    "shl": lambda a, b: a << np.minimum(b, 32),
    "shr": lambda a, b: a >> np.minimum(b, 32),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "min": np.minimum,
    "max": np.maximum,
    "popc": np.bitwise_count,
    "mov": lambda low, high=0: low | high << 16,
    "selp": lambda a, b, condition: np.where(condition, a, b),
    "setp.eq": np.equal,
    "setp.lt": np.less,
    "setp.le": np.less_equal,
    "setp.gt": np.greater,
    "setp.ge": np.greater_equal,
    "lop3": _lop3,
    "prmt": _prmt,
    "dp4a.u32": lambda a, b, c: np.int64((values(a, "u8") * values(b, "u8")).sum(-1)) + c,
    "vabsdiff4.u32.u32": lambda a, b, _: words(abs(values(a, "u8") - values(b, "u8")), "u8"),
    "shfl.sync.idx": lambda a, lane, *_: _shuffle(a, lane & 31),
    "shfl.sync.bfly": lambda a, distance, *_: _shuffle(a, _lanes(a) ^ distance),
    "shfl.sync.up": lambda a, by, *_: _shuffle(a, _lanes(a) - by * (_lanes(a) >= by)),
    "redux.sync.add": lambda a, _: _by_warp(a).sum(1).repeat(32),
    "redux.sync.max": lambda a, _: _by_warp(a).max(1).repeat(32),
    "vote.sync.ballot": lambda a, _: _by_warp(a << _lanes(a)).sum(1).repeat(32),
    "movmatrix.sync.aligned.m8n8.trans": _transpose,
}
_ON_FLOATS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: a * b + c,
    "div": np.divide,
    "abs": np.abs,
    "max": np.maximum,
    "rcp": np.reciprocal,
    "rsqrt": lambda a: a**-0.5,
    "ex2": np.exp2,
    "tanh": np.tanh,
}
_CONVERSIONS = {
    "cvt.u64.u32": lambda a: a,
    "cvt.f32.f16": lambda a: words(values(a, "f16")[:, :1], "f32"),
    "cvt.rn.f32.s32": lambda a: words(values(a, "s32"), "f32"),
    "cvt.rni.f32.f32": lambda a: words(np.rint(values(a, "f32")), "f32"),
    "cvt.rni.s32.f32": lambda a: words(np.rint(np.nan_to_num(values(a, "f32"))), "s32"),
    "cvt.rn.f16x2.e4m3x2": lambda a: words(values(a, "e4m3")[:, :2], "f16"),
    "cvt.rn.f16x2.f32": functools.partial(_pair, "f16"),
    "cvt.rn.bf16x2.f32": functools.partial(_pair, "bf16"),
    "cvt.rn.satfinite.e4m3x2.f32": functools.partial(_pair, "e4m3"),
    "cvt.pack.sat.s8.s32.b32": _pack_bytes,
}


def execute(opcode, count, operands):
    """The `count` results of an instruction."""
    name, kind = opcode.rsplit(".", 1)
    if opcode.startswith("mma"):
        return _mma(*opcode.split(".")[-4:-2], operands, sparse=".sp" in opcode)
    if opcode in _CONVERSIONS:
        return [_CONVERSIONS[opcode](*operands)]
    if name == "mov" and count == 2:
        return [operands[0] & 0xFFFF, operands[0] >> 16]
    if "f" in kind:
        kind = kind.removesuffix("x2")
        return [words(_ON_FLOATS[name.split(".")[0]](*(values(a, kind) for a in operands)), kind)]
    result = np.int64(_ON_BITS[name](*map(signed, operands) if kind == "s32" else operands))
    wide = kind.endswith("64") or name == "mad.wide"
    return [result if wide else result & (1 if kind == "pred" else WORD)]


def _mma(total, kind, operands, sparse):
    def tiles(registers, kind):
        """Each register is 8 rows, and each thread of a quad holds a run of its row."""
        return [
            values(register, kind).reshape(len(register) // 32, 8, -1) for register in registers
        ]

    def matrix(top, bottom):
        return np.concatenate([np.concatenate(half, 2) for half in (top, bottom)], 1)

    end = 8 if sparse else 6
    a = tiles(operands[:4], kind)
    left, right = matrix(a[::2], a[1::2]), np.concatenate(tiles(operands[4:end], kind), 2)
    if sparse:
        left = _spread(left, *operands[end + 4 :])
    product = (left @ right.mT).reshape(-1, 2, 32, 2)
    return [
        words(values(register, total) + product[:, i // 2, :, i % 2].reshape(-1, 1), total)
        for i, register in enumerate(operands[end : end + 4])
    ]


def _spread(kept, metadata, selector):
    """The rows of a 2:4 operand, with their zeros."""
    quads = metadata.reshape(-1, 8, 4)
    if kept.shape[2] == 16:  # two threads each hold half of the columns of both rows
        pair = quads[..., 2 * selector[0] :][..., :2]
        fields = np.concatenate([pair, pair >> 16], 1)[..., None] >> 2 * np.arange(8)
    else:  # each thread holds half of the columns of one row
        fields = np.concatenate([quads[..., ::2], quads[..., 1::2]], 1)[..., None]
        fields = fields >> 2 * np.arange(16)
    places = (fields.reshape(kept.shape) & 3) + np.arange(kept.shape[2]) // 2 * 4
    dense = np.zeros((*kept.shape[:2], 2 * kept.shape[2]))
    np.put_along_axis(dense, places, kept, 2)
    return dense
