"""The static description of a GEMM, from which a kernel is built, and its operands."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from viva_jax.formats.catalog import FORMATS
from viva_jax.formats.elements import Element, Integer, Minifloat
from viva_jax.kernels.prefetch import Span
from viva_jax.weights.layout import BLOCK, TILE
from viva_jax.weights.weight import CompressedWeight, Encoding

# The most inputs that tensor cores may sum on their own, by the operands' type. Their fp8 sums
# keep 14 bits, int32 wraps, and their float32 sums truncate, which adds up if terms share a sign.
_LONGEST_SUM = {"e4m3": 128, "s8": 2**17, "bf16": 2**16, "f16": 2**16}
_FOLDABLE = ("fp8", "float8_e8m0fnu", 32)  # the format of `x`, the scales' type and their group


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


Weight = CompressedWeight | jax.Array


class Operands(NamedTuple):
    """The arrays of `act(x @ weights[0] + biases[0])`, times a second such sum if it is gated.

    Attributes:
        x: `[tokens, in]`.
        weights: One or two `[in, out]`; with `group_sizes`, `[experts, in, out]`.
        biases: For each weight None or `[out]`; with `group_sizes`, `[experts, out]`.
        group_sizes: int32 `[experts]`. Negative sizes count as 0, and rows past the sum are 0.
        norm: `[in]`: the gain of an RMSNorm of `x`, which comes first.
        residual: `[tokens, out]`, which is added last. Neither goes with `group_sizes`.
        prefetch: The weights that the next launch reads, which do not enter the result.
    """

    x: jax.Array
    weights: tuple[Weight, ...]
    biases: tuple[jax.Array | None, ...] = (None,)
    group_sizes: jax.Array | None = None
    norm: jax.Array | None = None
    residual: jax.Array | None = None
    prefetch: tuple[CompressedWeight, ...] = ()

    def one_by_one(self) -> list["Operands"]:
        """The same operands, for each weight alone, and without what comes after the sums."""
        pairs = zip(self.weights, self.biases, strict=True)
        bare = self._replace(residual=None, prefetch=())
        return [bare._replace(weights=(w,), biases=(bias,)) for w, bias in pairs]


class Verdict(NamedTuple):
    """Whether a backend takes a matmul, and why, as one sentence."""

    takes: bool
    reason: str


@dataclasses.dataclass(frozen=True)
class GemmProblem:
    """`act(x @ w + bias)`, or the gated or grouped form of it.

    The kernels compute its transpose, because sparse MMAs want the weight on the left.
    That also lets as few as 8 tokens fill an MMA.

    Attributes:
        tokens: Rows of `x`.
        inputs: Columns of `x`, which are summed over.
        outputs: Columns of the result.
        dtype: Of `x`: "bfloat16" or "float16".
        encoding: Of the weight; None for a plain array of `dtype`.
        zero_points: Whether the weight has them.
        channel_scales: Whether the weight has a second scale for each output.
        weights: 2 for a gated GEMM.
        experts: The size of the stack in a grouped GEMM, or None.
        bias_dtype: None without a bias.
        activation: A name from `epilogue.ACTIVATIONS`, or None.
        out_dtype: Of the result.
        transposed: Whether it is `x @ w.T`, as in a backward pass. `x` is then not quantized.
        widened: Whether a quantized `x` goes to the 16-bit MMAs, even if 8-bit ones could take it.
        norm_dtype: That of the gain, if the kernel itself normalizes `x`; otherwise None.
        norm_eps: Added to the mean square there.
        residual_dtype: None unless the kernel adds a residual.
        rounds_x: Whether the kernel itself rounds `x` to its input format, for 16-bit MMAs.
        prefetch: What the kernel asks the L2 cache for, once its main loop ends.
    """

    tokens: int
    inputs: int
    outputs: int
    dtype: str = "bfloat16"
    encoding: Encoding | None = None
    zero_points: bool = False
    channel_scales: bool = False
    weights: int = 1
    experts: int | None = None
    bias_dtype: str | None = None
    activation: str | None = None
    out_dtype: str = "bfloat16"
    transposed: bool = False
    widened: bool = False
    norm_dtype: str | None = None
    norm_eps: float = 1e-6
    residual_dtype: str | None = None
    rounds_x: bool = False
    prefetch: tuple[Span, ...] = ()

    @classmethod
    def of(
        cls,
        operands: Operands,
        activation: str | None = None,
        out_dtype: DTypeLike | None = None,
        transposed: bool = False,
    ) -> "GemmProblem":
        """Describes operands whose weights are alike, but for their ends. It reads no values."""
        x, first, bias = operands.x, operands.weights[0], operands.biases[0]
        packed = first if isinstance(first, CompressedWeight) else None
        *stack, inputs, outputs = first.shape if packed is None else packed._matrix_shape
        return cls(
            tokens=x.shape[0],
            inputs=outputs if transposed else inputs,
            outputs=inputs if transposed else outputs,
            dtype=_name(x.dtype),
            encoding=None if packed is None else packed._encoding,
            zero_points=packed is not None and packed._zeros is not None,
            channel_scales=packed is not None and packed._channel_scales is not None,
            weights=len(operands.weights),
            experts=None if operands.group_sizes is None else stack[0],
            bias_dtype=None
            if bias is None
            else _name(bias.dtype if bias.dtype.itemsize == 2 else "float32"),
            activation=activation,
            out_dtype=_name(x.dtype if out_dtype is None else out_dtype),
            transposed=transposed,
        )

    def with_ends(self, operands: Operands, norm_eps: float) -> "GemmProblem":
        """The problem with the norm and the residual that these operands have."""
        ends = operands.norm, operands.residual
        norm, residual = (None if a is None else _name(a.dtype) for a in ends)
        eps = norm_eps if norm else self.norm_eps
        return dataclasses.replace(self, norm_dtype=norm, norm_eps=eps, residual_dtype=residual)

    @property
    def weight_shape(self) -> tuple[int, int]:
        """`[in, out]` of one matrix, as it is stored."""
        return (self.outputs, self.inputs) if self.transposed else (self.inputs, self.outputs)

    @property
    def k_blocks(self) -> int:
        """Runs of 64 inputs, the unit of the weight's layout."""
        return ceil_div(self.inputs, BLOCK)

    @property
    def tiles(self) -> int:
        """Of 16 outputs, with the weight's padding."""
        return round_up(self.outputs, BLOCK if self.transposed else TILE) // TILE

    @property
    def pruned(self) -> bool:
        return self.encoding is not None and self.encoding.sparsity is not None

    @property
    def sparse(self) -> bool:
        """Whether the sparse tensor cores run it. The transpose of a 2:4 weight is not 2:4."""
        return self.pruned and not self.transposed

    @property
    def folded(self) -> bool:
        """Whether some words of the codes lie in the spare bits of others; see `layout`."""
        return self.encoding is not None and self.encoding.layout.folded

    @property
    def input_format(self) -> str | None:
        return None if self.encoding is None or self.transposed else self.encoding.input_format

    @property
    def input_group_size(self) -> int | None:
        return self.encoding.input_group_size if self.encoding and self.input_format else None

    @property
    def token_scales(self) -> bool:
        """Whether `x` has one scale for each token, which the epilogue applies."""
        return self.input_format is not None and not (self.input_group_size or self.rounds_x)

    @property
    def resident_x(self) -> bool:
        """Whether each CTA prepares all of `x` for itself."""
        return self.rounds_x or self.norm_dtype is not None

    @functools.cached_property
    def eight_bit(self) -> bool:
        """Whether the 8-bit tensor cores run it: the codes must be exact in the type of `x`."""
        e = self.encoding
        if e is None or e.format is None or self.input_format is None:
            return False
        if e.layout.width == 4:  # it is laid out for them alone
            return True
        element = FORMATS[e.format].element
        if self.widened or (self.channel_scales and e.format != self.input_format):
            return False
        if isinstance(element, Minifloat) and element.bits == 4:
            return (self.input_format, e.scale_dtype, self.group_size) == _FOLDABLE
        exact = e.format == self.input_format or (
            isinstance(element, Integer) and element.bits == 4
        )
        return exact and (self.group_size or BLOCK) % BLOCK == 0  # smaller groups promote too often

    @property
    def folds_scales(self) -> bool:
        """Whether the groups' scales, which are powers of two, go into e4m3 operands."""
        return self.eight_bit and self.group_size == _FOLDABLE[2]

    @property
    def kind(self) -> str:
        """The PTX type of the MMAs' operands."""
        if self.eight_bit:
            return "s8" if self.input_format == "int8" else "e4m3"
        return "bf16" if self.dtype == "bfloat16" else "f16"

    @property
    def scales_partials(self) -> bool:
        """Whether the scales of groups, of the weight or of `x`, are applied in promotion."""
        return self.eight_bit and bool(self.group_size or self.input_group_size)

    @property
    def promotes(self) -> bool:
        """Whether MMAs sum short runs of inputs, which ordinary float32 additions then add up."""
        return self.scales_partials or self.inputs > _LONGEST_SUM[self.kind]

    @property
    def promotion_k(self) -> int:
        """The most inputs in such a run."""
        if not self.scales_partials:
            return 256 if self.sparse else 128
        return 128 if self.folds_scales else math.gcd(128, self.group_size or 128)

    @property
    def integer_accumulators(self) -> bool:
        """Whether the accumulators that reach the epilogue are int32."""
        return self.kind == "s8" and not self.promotes

    @functools.cached_property
    def element(self) -> Element | None:
        """What is dequantized in registers; None if the tensor cores read the codes as they are."""
        if self.encoding is None or self.encoding.format is None:
            return None
        element = FORMATS[self.encoding.format].element
        reordered = self.sparse and self.encoding.layout.width == 2
        return None if self.eight_bit and element.bits == 8 and not reordered else element

    @property
    def uses_table(self) -> bool:
        """Whether codes are dequantized by looking them up."""
        element = self.element
        return element is not None and element.bits == 4 and not isinstance(element, Integer)

    @property
    def scale_dtype(self) -> str | None:
        return None if self.encoding is None else self.encoding.scale_dtype

    @property
    def group_size(self) -> int | None:
        """None if one scale serves all of the weight's inputs."""
        size = None if self.encoding is None else self.encoding.group_size
        return size if size is not None and size < self.weight_shape[0] else None

    @property
    def groups(self) -> int:
        """Rows of the stored scales."""
        size = None if self.encoding is None else self.encoding.group_size
        return ceil_div(round_up(self.weight_shape[0], BLOCK), size) if size else 1

    @property
    def stages_scales(self) -> bool:
        """Whether the scales change along the sum, and so cannot wait for the epilogue."""
        return self.scale_dtype is not None and (self.transposed or self.group_size is not None)

    @property
    def permutes_x(self) -> bool:
        """Whether 8-bit MMAs meet a layout for 16-bit ones; see `dequantize_bytes.x_order`."""
        return self.eight_bit and self.encoding is not None and self.encoding.layout.width == 2

    @property
    def x_itemsize(self) -> int:
        return 1 if self.eight_bit else 2

    @property
    def x_width(self) -> int:
        """Columns of `x` as a kernel sees it: rows are padded to what is moved or permuted."""
        return round_up(self.inputs, 32 if self.permutes_x else 16 // self.x_itemsize)

    @property
    def x_bytes_per_mma(self) -> int:
        return 64 if self.sparse else 32

    @property
    def mmas_per_k_block(self) -> int:
        return BLOCK * self.x_itemsize // self.x_bytes_per_mma

    @property
    def out_itemsize(self) -> int:
        return jnp.dtype(self.out_dtype).itemsize

    def row_tiles(self, tile_m: int) -> int:
        """The most tiles of `tile_m` rows that it can take, since no tile spans two experts."""
        if self.experts is None:
            return ceil_div(self.tokens, tile_m)
        groups = min(self.experts + 1, self.tokens)
        return groups + (self.tokens - groups) // tile_m


def _name(dtype: Any) -> str:
    return jnp.dtype(dtype).name
