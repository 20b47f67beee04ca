"""Threads that run pieces of work in order.

A `ThreadPoolExecutor` would take several locks for each piece, and with every lock a busy
thread may lose the GIL.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any


class Workers:
    """Up to `limit` threads, started as work piles up. A failure goes to `on_failure`."""

    def __init__(self, limit: int, on_failure: Callable[[BaseException], Any]) -> None:
        self._limit, self._on_failure = limit, on_failure
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._submitted, self._finished = 0, [0] * limit
        self._cancelled = False

    def submit(self, work: Callable[[], None]) -> None:
        self._queue.put(work)
        self._submitted += 1
        if len(self._threads) < min(self._limit, self._submitted - sum(self._finished)):
            # As a daemon, a thread cannot keep the process alive after a second Ctrl-C.
            thread = threading.Thread(
                None, self._serve, "viva_jax.stream_gemm", (len(self._threads),), daemon=True
            )
            self._threads.append(thread)
            thread.start()

    def close(self, *, cancel: bool = False) -> None:
        """Lets the threads end once the work is done, or with `cancel` once what has begun is."""
        self._cancelled = cancel
        for _ in self._threads:
            self._queue.put(None)

    def join(self) -> None:
        for thread in self._threads:
            if thread.is_alive():  # Ctrl-C may have come before it was started
                thread.join()

    def _serve(self, number: int) -> None:
        while (work := self._queue.get()) and not self._cancelled:
            try:
                work()
            except BaseException as failure:
                self._on_failure(failure)
            work = None  # or its arrays would stay alive while this thread waits
            self._finished[number] += 1
