"""What all importers share: claiming a layer's tensors, checking them, and making its entry."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.checkpoints.container import Tensor, as_bytes
from viva_jax.checkpoints.documents import brief
from viva_jax.checkpoints.entries import Entry
from viva_jax.weights.axes import Axes
from viva_jax.weights.parts import Parts, pack
from viva_jax.weights.weight import FLOAT_DTYPES, CompressedWeight, Encoding

# A file does not say which class of module owns a tensor, so lookup tables go by their names.
_TABLE = re.compile(
    r"(^|\.)((\w+_)?emb(ed|edding|eddings)?|embed_(tokens|positions|in)|wte|wpe|shared"
    r"|relative_attention_bias)\.(\d+\.)?weight$"
)

Arrays = dict[str, Any]  # the fields of `Parts`, on the host


def is_table(name: str) -> bool:
    """Whether the tensor is an embedding, `[entries, width]`."""
    return _TABLE.search(name) is not None


def is_linear(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a dense tensor is a linear layer's weight, which PyTorch holds as `[out, in]`."""
    *_, module, own = f".{name}".lower().split(".")
    return own == "weight" and len(shape) == 2 and not (is_table(name) or module.endswith("norm"))


@dataclasses.dataclass
class Pool:
    """The state of one import.

    Attributes:
        tensors: Those that no layer has claimed yet.
        dtype: The model's dtype, if its config names one.
        entries: The compressed weights found so far.
        ignored: Sentences about what the checkpoint asks for and does not get.
        expects_weights: False for a config that quantizes only activations or the KV cache.
    """

    tensors: dict[str, Tensor]
    dtype: str | None
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    ignored: set[str] = dataclasses.field(default_factory=set)
    expects_weights: bool = True

    def layers(self, *suffixes: str) -> Iterator["Layer"]:
        """Each layer that has a tensor with one of these suffixes."""
        pattern = re.compile(rf"(|.*\.)({'|'.join(map(re.escape, suffixes))})", re.DOTALL)
        markers = {
            m[1]: tensor for n, tensor in self.tensors.items() if (m := pattern.fullmatch(n))
        }
        return (Layer(self, prefix, marker) for prefix, marker in markers.items())

    def ignore(self, suffixes: Sequence[str], consequence: str) -> None:
        """Sets aside tensors that hold no weight, and says so."""
        for suffix in suffixes:
            for layer in self.layers(suffix):
                del self.tensors[layer.prefix + suffix]
                self.ignored.add(f"its {suffix} tensors are not used, so {consequence}")


@dataclasses.dataclass
class Layer:
    """The tensors whose names begin with `prefix`; `marker` is the one that revealed them."""

    pool: Pool
    prefix: str
    marker: Tensor
    claimed: list[Tensor] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")

    def has(self, suffix: str) -> bool:
        return self.prefix + suffix in self.pool.tensors

    def take(self, suffix: str, dtypes: Sequence[str], *shapes: tuple[int | None, ...]) -> Tensor:
        """Claims a tensor of one of these dtypes and shapes, in which None is any size."""
        if not self.has(suffix):
            names = [*self.pool.tensors, *(tensor.name for tensor in self.claimed)]
            others = [n.removeprefix(self.prefix) for n in names if n.startswith(self.prefix)]
            raise ValueError(
                f"{self.marker.file}: the quantization config calls for tensor "
                f"{brief(self.prefix + suffix)}, but that layer has only {brief(sorted(others))}"
            )
        tensor = self.pool.tensors.pop(self.prefix + suffix)
        shape, dtype = tensor.spec
        if dtype.name not in dtypes or 0 in shape or not any(_fits(shape, s) for s in shapes):
            wanted = str(list(shapes[0])).replace("None", "*")
            raise tensor.error(
                f"is {tensor.spec}, but the quantization config and the layer's other tensors "
                f"call for {' or '.join(dtypes)} {wanted}"
            )
        self.claimed.append(tensor)
        return tensor

    def dtype(self, like: Tensor) -> str:
        """The model's dtype, or else that of one of the layer's tensors."""
        own = like.spec.dtype.name
        return self.pool.dtype or (own if own in FLOAT_DTYPES else "bfloat16")

    def add(self, rows: int, columns: int, encoding: Encoding, read: Callable[[], Arrays]) -> None:
        """Enters the claimed tensors as one `[rows, columns]` weight, whose parts `read` gives."""
        name, shape, axes = self.prefix + "weight", (rows, columns), Axes()
        if is_table(name):
            shape = (columns, rows)
            axes = Axes.of(shape, in_axis=1, out_axis=0)

        def fetch() -> CompressedWeight:
            return pack(Parts(**jax.device_put(read()), encoding=encoding, axes=axes))

        dtype = jnp.dtype(encoding.dtype)
        self.pool.entries[name] = Entry(shape, dtype, tuple(self.claimed), fetch, encoding, axes)


def unpack_fields(words: np.ndarray, bits: int) -> np.ndarray:
    """Splits the words along the last axis into uint8 fields of 4 or 8 bits, the lowest first."""
    fields = as_bytes(words)
    if bits == 4:  # spread each byte's nibbles over the two bytes of a uint16
        wide = fields.astype(np.uint16)
        wide |= wide << 4
        wide &= 0x0F0F
        fields = wide.view(np.uint8)
    return fields.reshape(*words.shape[:-1], -1)


def read_finite(tensor: Tensor, dtype: str | None = None) -> np.ndarray:
    """Reads scales, optionally reinterpreting their bytes."""
    values = tensor.read().view(jnp.dtype(dtype or tensor.spec.dtype))
    if not np.isfinite(values.astype(np.float32)).all():
        raise tensor.error("holds a NaN or an infinity")
    return values


def byte_codes(tensor: Tensor) -> np.ndarray:
    """The bytes of an int8 or e4m3 tensor."""
    codes = tensor.read().view(np.uint8)
    # e4m3 is NaN at 0x7F and 0xFF, which a decoder that skips the special case would read as 480.
    is_float = tensor.spec.dtype != np.int8
    if is_float and (codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F):
        raise tensor.error("holds a NaN")
    return codes


def read_permutation(g_idx: Tensor, group_size: int | None) -> np.ndarray | None:
    """The order of the inputs that makes each group contiguous; None if they are already."""
    groups = g_idx.read()
    contiguous = np.arange(len(groups)) // (group_size or len(groups))
    if np.array_equal(groups, contiguous):
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], contiguous):
        raise g_idx.error(
            f"must put {group_size or len(groups)} inputs in each of the groups 0 to "
            f"{contiguous[-1]}, as the config's group_size says"
        )
    return order


def count_groups(rows: int, group_size: int | None) -> int:
    return -(-rows // (group_size or rows))


def _fits(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(wanted in (None, size) for size, wanted in pairs)
