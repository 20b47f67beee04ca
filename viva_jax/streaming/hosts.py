"""Seeing the arrays that live on the host as NumPy views, without copying them."""

import ctypes
import mmap
import os
from typing import Any

import numpy as np

from viva_jax.hardware.memory import in_host_memory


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


def overlap(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether writing to one view may change the other, be it through two maps of one file."""
    try:
        if np.shares_memory(first, second, max_work=100_000):  # type: ignore[arg-type]
            return True
    except np.exceptions.TooHardError:
        return True
    one, other = _file_map(first), _file_map(second)
    if one is None or other is None or one is other or not _same_file(one, other):
        return False
    (start, end), (other_start, other_end) = _file_span(first, one), _file_span(second, other)
    return start < other_end and other_start < end


def _file_map(view: Any) -> np.memmap | None:
    """The memory map that a view was taken from."""
    while isinstance(view, np.ndarray):
        if isinstance(view, np.memmap) and isinstance(view.base, mmap.mmap):
            return view
        view = view.base
    return None


def _same_file(one: np.memmap, other: np.memmap) -> bool:
    if one.filename is None or other.filename is None:
        return False
    try:
        return os.path.samefile(one.filename, other.filename)
    except OSError:  # it was unlinked after it was mapped
        return one.filename == other.filename


def _file_span(view: np.ndarray, whole: np.memmap) -> tuple[int, int]:
    low, high = np.lib.array_utils.byte_bounds(view)
    shift = whole.offset - whole.ctypes.data
    return low + shift, high + shift
