"""Moving one block between a NumPy view and a device, as pieces that threads run side by side.

A view may be smaller than its block. It then fills the block's first rows and columns.
"""

import contextlib
import functools
import queue
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.streaming.cuda import MAX_PITCH, Driver, Rows

# One thread copies a few GB/s, so it takes several in each direction to fill the link.
THREADS = 8
STAGING_BYTES = 8 << 20
PINNED_PIECE_BYTES = 32 << 20

# Times a stage, given its name and the bytes that it moves.
Stopwatch = Callable[[str, int], contextlib.AbstractContextManager[None]]
Piece = Callable[[Stopwatch], None]


class Slot:
    """Room for one block on a device. `array` holds the last block whose pieces have all run."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self.array: Any = None


class Link(Protocol):
    """The way to and from one device. Nothing may read a slot while it is being filled."""

    threads: int

    def reserve(self, slot: Slot) -> None: ...

    def upload(self, view: np.ndarray, slot: Slot) -> list[Piece]: ...

    def download(self, block: jax.Array, view: np.ndarray) -> list[Piece]: ...


@functools.cache
def link_to(device: Any) -> Link:
    """Returns the device's link, which keeps its staging from call to call."""
    if device.platform == "gpu" and "cuda" in device.client.platform_version.lower():
        with contextlib.suppress(OSError):
            return PinnedLink(device, Driver(device.local_hardware_id))
    return PortableLink(device)


class PortableLink:
    """Copies whole blocks with JAX's own transfers, on any platform."""

    threads = 2

    def __init__(self, device: Any) -> None:
        self._device = device

    def reserve(self, slot: Slot) -> None:
        """Does nothing, since each upload allocates."""

    def upload(self, view: np.ndarray, slot: Slot) -> list[Piece]:
        def piece(timed: Stopwatch) -> None:
            slot.array = None
            with timed("stage", view.nbytes):
                block = np.zeros(slot.shape, slot.dtype)
                _assign(block[: view.shape[0], : view.shape[1]], view)
            with timed("upload", block.nbytes):
                slot.array = jax.device_put(block, self._device).block_until_ready()

        return [piece]

    def download(self, block: jax.Array, view: np.ndarray) -> list[Piece]:
        def piece(timed: Stopwatch) -> None:
            with timed("download", block.nbytes):
                values = np.asarray(block)
            with timed("unstage", view.nbytes):
                _assign(view, values[: view.shape[0], : view.shape[1]])

        return [piece]


class PinnedLink:
    """Copies through small pinned buffers, one for each busy thread, whatever the block's size.

    A view that is pinned already, and needs no conversion, skips the staging.
    """

    def __init__(self, device: Any, driver: Driver) -> None:
        self.threads = THREADS
        self._device, self._driver = device, driver
        self._idle: queue.SimpleQueue[tuple[Any, np.ndarray]] = queue.SimpleQueue()

    def reserve(self, slot: Slot) -> None:
        """Allocates the array that every upload to the slot overwrites."""
        slot.array = jnp.zeros(slot.shape, slot.dtype, device=self._device)

    def upload(self, view: np.ndarray, slot: Slot) -> list[Piece]:
        return self._pieces(view, slot.array, self._upload)

    def download(self, block: jax.Array, view: np.ndarray) -> list[Piece]:
        return self._pieces(view, block, self._download)

    def _pieces(self, view: np.ndarray, block: jax.Array, move: Callable[..., None]) -> list[Piece]:
        size, direct = block.dtype.itemsize, self._reaches(view, block.dtype)
        elements = (PINNED_PIECE_BYTES if direct else STAGING_BYTES) // size
        width = min(view.shape[1], elements)
        height = elements // width
        start = block.block_until_ready().unsafe_buffer_pointer()

        def piece(row: int, column: int, timed: Stopwatch) -> None:
            # Naming `block` here keeps its memory alive for as long as the copy can run.
            pitch = block.shape[1] * size
            there = Rows(start + row * pitch + column * size, pitch)
            part = view[row : row + height, column : column + width]
            with self._channel() as (stream, staging):
                pinned = part if direct else np.ndarray(part.shape, block.dtype, staging)
                move(stream, part, pinned, there, timed)

        return [
            functools.partial(piece, row, column)
            for row in range(0, view.shape[0], height)
            for column in range(0, view.shape[1], width)
        ]

    def _upload(
        self, stream: Any, part: np.ndarray, pinned: np.ndarray, there: Rows, timed: Stopwatch
    ) -> None:
        if pinned is not part:
            with timed("stage", part.nbytes):
                _assign(pinned, part)
        with timed("upload", pinned.nbytes):
            self._driver.copy(stream, there, _rows(pinned), len(pinned), pinned[0].nbytes)

    def _download(
        self, stream: Any, part: np.ndarray, pinned: np.ndarray, there: Rows, timed: Stopwatch
    ) -> None:
        with timed("download", pinned.nbytes):
            self._driver.copy(stream, _rows(pinned), there, len(pinned), pinned[0].nbytes)
        if pinned is not part:
            with timed("unstage", part.nbytes):
                _assign(part, pinned)

    def _reaches(self, view: np.ndarray, dtype: np.dtype) -> bool:
        """Whether the device can copy the view as it lies."""
        pitch, step = view.strides
        if view.dtype != dtype or step != dtype.itemsize or not view[0].nbytes <= pitch < MAX_PITCH:
            return False
        return all(self._driver.is_pinned(end.ctypes.data) for end in (view, view[-1:, -1:]))

    @contextlib.contextmanager
    def _channel(self) -> Iterator[tuple[Any, np.ndarray]]:
        """Lends a stream and a staging buffer to one thread."""
        try:
            channel = self._idle.get_nowait()
        except queue.Empty:
            channel = self._driver.create_stream(), self._driver.allocate_pinned(STAGING_BYTES)
        try:
            yield channel
        finally:
            self._idle.put(channel)


def _rows(view: np.ndarray) -> Rows:
    return Rows(view.ctypes.data, view.strides[0])


def _assign(target: np.ndarray, source: np.ndarray) -> None:
    if target.dtype == source.dtype:  # as integers, bfloat16 is copied in bulk and without the GIL
        bits = f"uint{8 * source.itemsize}"
        target, source = target.view(bits), source.view(bits)
    np.copyto(target, source, casting="unsafe")
