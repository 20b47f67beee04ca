"""Telling the user how far a long run has come, and how far a broken one came."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from viva_jax.streaming.tiling import Extent, Tiling

Report = Callable[[int, int], None]
Progress = bool | Callable[[int, int], object] | None

QUIET_SECONDS = 2.0
NAMED_REGIONS = 4


@contextlib.contextmanager
def reporter(progress: Progress) -> Iterator[Report]:
    """Yields a function to call often, with the chunks that are done and their total."""
    start, last, bar = time.monotonic(), 0, None
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())

    def report(done: int, total: int) -> None:
        nonlocal last, bar
        if callable(progress):
            if done != last:
                last = done
                progress(done, total)
            return
        slow = progress is None and watched and time.monotonic() - start > QUIET_SECONDS
        if bar is None and (progress or slow):
            bar = stack.enter_context(_bar())
            bar.add_task("stream_gemm", total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with contextlib.ExitStack() as stack:
        yield report


def _bar() -> Any:
    from rich import console, progress

    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    return progress.Progress(*columns, console=console.Console(stderr=True))


def annotate(failure: BaseException, out: Any, written: list[Extent], tiling: Tiling) -> None:
    """Gives an exception a note, the result so far, and the slices of it that are final."""
    regions = _regions(written, tiling)
    vars(failure).update(out=out, completed=regions)
    names = [f"out[{r.start}:{r.stop}, {c.start}:{c.stop}]" for r, c in regions[:NAMED_REGIONS]]
    if len(regions) > NAMED_REGIONS:
        names.append(f"{len(regions) - NAMED_REGIONS} more regions")
    failure.add_note(
        f"stream_gemm stopped after {len(written)} of {tiling.counts.rows * tiling.counts.columns} "
        f"chunks. Complete: {', '.join(names) or 'no part of out'}. "
        "This exception holds `out`, and those slices as `completed`."
    )


def _regions(written: list[Extent], tiling: Tiling) -> list[tuple[slice, slice]]:
    """Joins chunks into rectangles, first along rows and then down columns."""
    shape, chunk = tiling.problem.shape, tiling.chunk
    rows_of_run: dict[tuple[int, int], list[int]] = {}
    for row, chunks in itertools.groupby(sorted(written), lambda index: index.rows):
        for run in _runs([index.columns for index in chunks]):
            rows_of_run.setdefault(run, []).append(row)
    corners = sorted((rows, run) for run, found in rows_of_run.items() for rows in _runs(found))
    return [
        (
            slice(top * chunk.rows, min(bottom * chunk.rows, shape.rows)),
            slice(left * chunk.columns, min(right * chunk.columns, shape.columns)),
        )
        for (top, bottom), (left, right) in corners
    ]


def _runs(ascending: list[int]) -> Iterator[tuple[int, int]]:
    for _, pairs in itertools.groupby(enumerate(ascending), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield run[0], run[-1] + 1
