"""What a checkpoint holds, from its headers."""

import dataclasses
import html
import os
import re

from viva_jax.checkpoints.entries import Entry, describe
from viva_jax.checkpoints.reader import Checkpoint
from viva_jax.hardware.units import format_bytes


@dataclasses.dataclass(frozen=True)
class Row:
    """One weight of a `Listing`.

    Attributes:
        name: As in the result of `import_weights`.
        format: Such as "int4+2:4, groups of 128"; for a plain array, its dtype.
        shape: As it loads, so `[in, out]` for a linear layer.
        dtype: What it loads or decompresses as.
        nbytes: Its size on disk, with scales and metadata.
    """

    name: str
    format: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Listing:
    """A checkpoint's `rows`, and the `nbytes` of them all, tied ones once. It prints as a table."""

    rows: tuple[Row, ...]
    nbytes: int

    def _cells(self) -> list[tuple[str, ...]]:
        rows = [
            (_printable(row.name), row.format, str(list(row.shape)), format_bytes(row.nbytes))
            for row in self.rows
        ]
        total = (f"total of {len(rows):,}", "", "", format_bytes(self.nbytes))
        return [("tensor", "format", "shape", "size"), *rows, total]

    def __repr__(self) -> str:
        cells = self._cells()
        a, b, c, d = (max(map(len, column)) for column in zip(*cells, strict=True))
        return "\n".join(f"{r[0]:<{a}}  {r[1]:<{b}}  {r[2]:<{c}}  {r[3]:>{d}}" for r in cells)

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for index, row in enumerate(self._cells())
            for tag in ["td" if index else "th"]
        )
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def inspect(source: str | os.PathLike[str], *, revision: str | None = None) -> Listing:
    """Lists each weight's format, shape and size, without loading any.

    Args:
        source: A file or folder of ours, or anything that `import_weights` takes.
        revision: A branch, tag or commit on the hub, whose weights are downloaded.

    Raises:
        ValueError: If a header is damaged or contradicts the config.
        OSError: If the checkpoint or one of its shards is missing.
    """
    entries = Checkpoint(source, revision).entries
    rows = tuple(_row(name, entries[name]) for name in sorted(entries, key=_natural_order))
    return Listing(rows, sum({id(entry): entry.nbytes for entry in entries.values()}.values()))


def _row(name: str, entry: Entry) -> Row:
    format = str(entry.dtype) if entry.encoding is None else describe(entry.encoding)
    if entry.encoding is not None and entry.encoding.format is None:
        format = f"{entry.dtype}+{format}"
    return Row(name, format, entry.shape, str(entry.dtype), entry.nbytes)


def _printable(name: str) -> str:
    """A name from a file must not be able to steer the terminal."""
    return name if name.isprintable() else ascii(name)


def _natural_order(name: str) -> str:
    """Puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
