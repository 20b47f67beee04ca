"""Seeing the arrays that live on the host as NumPy views, without copying them."""

import ctypes
import itertools
import math
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from viva_jax.arguments import read_count
from viva_jax.hardware.devices import present_device
from viva_jax.hardware.memory import in_host_memory

MAPS = Path("/proc/self/maps")


def pinned_empty(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> np.ndarray:
    """Like `numpy.empty`, in pinned memory, which a GPU reads and writes with no copy on the host.

    The memory comes from JAX's pool, and goes back to it with the array's last view.
    """
    sizes = [read_count("shape", n, least=0) for n in (shape if np.ndim(shape) else [shape])]  # type: ignore[union-attr]
    if (dtype := np.dtype(dtype)).hasobject or not dtype.itemsize:
        raise TypeError(f"dtype must hold plain data of a fixed size, not {dtype}")
    device, memory = present_device(), np.empty(math.prod(sizes) * dtype.itemsize, np.uint8)
    if device.platform in ("cpu", "gpu"):
        pinned = jax.sharding.make_single_device_sharding(device, memory_kind="pinned_host")
        memory = host_view(jax.device_put(memory, pinned))  # type: ignore[assignment]
    return np.ndarray(sizes, dtype, memory)


def host_view(array: Any) -> np.ndarray | None:
    """A writable view of a JAX array's own memory, or None unless that is one host buffer."""
    if len(array.devices()) != 1:
        return None
    (device,) = array.devices()
    on_host = device.platform == "cpu" or in_host_memory(array)
    if not on_host or device.platform not in ("cpu", "gpu"):  # a TPU's host arrays are tiled
        return None
    if tuple(array.format.layout.major_to_minor) != tuple(range(array.ndim)):
        return None
    if not array.size:
        return np.empty(array.shape, array.dtype)
    address = array.block_until_ready().unsafe_buffer_pointer()
    memory: Any = (ctypes.c_char * array.nbytes).from_address(address)
    memory.owner = array
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


def forget_copy(array: Any) -> None:
    """Drops the NumPy copy that a JAX array keeps once it is read, after writing to its memory."""
    if getattr(array, "_npy_value", None) is not None:
        array._npy_value = None


def is_column_major(view: np.ndarray) -> bool:
    """Whether neighbours in a column lie closer together than neighbours in a row."""
    down, across = map(abs, view.strides)
    return min(view.shape) > 1 and 0 < down < across


def same_elements(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether each element of one view is the other's at the same index."""
    return all(
        first.__array_interface__[key] == second.__array_interface__[key]
        for key in ("shape", "strides", "typestr")
    ) and (first.ctypes.data == second.ctypes.data)


def overlap(
    first: np.ndarray, second: np.ndarray, read_maps: Callable[[], "list[_Span] | None"]
) -> bool:
    """Whether writing to one view may change the other, be it through two of the `file_maps`."""
    try:
        if np.shares_memory(first, second, max_work=100_000):  # type: ignore[arg-type]
            return True
    except np.exceptions.TooHardError:
        return True
    if _is_private(first) or _is_private(second):
        return False
    maps = read_maps()
    # Within one map of a file, the addresses have told already.
    return any(
        (one.file is None or other.file is None or one.file == other.file)
        and one.shift != other.shift
        and max(one.start, other.start) < min(one.end, other.end)
        for one, other in itertools.product(_file_spans(first, maps), _file_spans(second, maps))
    )


def _is_private(view: np.ndarray) -> bool:
    """Whether NumPy or a GPU's pinned pool allocated the memory, so that it has one address."""
    base: Any = view
    while isinstance(base, np.ndarray) and not base.flags.owndata:
        base = base.base
    if isinstance(owner := getattr(base, "owner", None), jax.Array):
        # A CPU's array may be the very memory map that it was made from.
        return all(device.platform == "gpu" for device in owner.devices())
    return isinstance(base, np.ndarray)


class _Span(NamedTuple):
    """Bytes of a file, which is None if unknown. An address plus `shift` is a place in it."""

    file: Any
    shift: int
    start: int
    end: int


def file_maps() -> list[_Span] | None:
    """All that the process has mapped of files, with a name or not; None unless this is Linux.

    That takes milliseconds, in each of which a GPU's link would move 50 MB.
    """
    if not MAPS.exists():
        return None
    maps = []
    for line in MAPS.read_bytes().splitlines():
        addresses, _, offset, device, inode, *_ = line.split()
        if int(inode):
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            shift = int(offset, 16) - start
            maps.append(_Span((device, inode), shift, start + shift, end + shift))
    return maps


def _file_spans(view: np.ndarray, maps: list[_Span] | None) -> Iterator[_Span]:
    """The parts of files that a view lies in."""
    low, high = np.lib.array_utils.byte_bounds(view)
    if maps is not None:
        for file, shift, start, end in maps:
            if start < high + shift and low + shift < end:
                yield _Span(file, shift, max(low + shift, start), min(high + shift, end))
        return
    whole: Any = view
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap):
        status = os.stat(name) if os.path.exists(name := whole.filename or "") else None
        shift = whole.offset - whole.ctypes.data
        yield _Span(status and (status.st_dev, status.st_ino), shift, low + shift, high + shift)
