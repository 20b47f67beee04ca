"""Loads, stores and asynchronous copies. Shared addresses have 32 bits, global ones 64."""

from collections.abc import Sequence

from viva_jax.kernels.ptx.program import Int, Value, emit, render, select, variable

_EVICT_FIRST = 0x12F0000000000000  # the cache policy that `createpolicy` would make


def _at(address: Value) -> str:
    return f"[{address.name}]"


def _access(nbytes: int) -> str:
    return {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[nbytes]


def load(
    address: Value, nbytes: int = 4, *, where: Value | None = None, remote: bool = False
) -> list[Value]:
    """Reads 1 to 16 aligned bytes as words, which are 0 unless `where` holds.

    Global memory is read as constant. `remote` addresses come from `threads.in_cta`.
    """
    space = "global.nc" if address.kind == "l" else "shared::cluster" if remote else "shared"
    words = [Value() if where is None else variable(0) for _ in range(max(1, nbytes // 4))]
    target = words if len(words) > 1 else words[0]
    emit(f"ld.{space}.{_access(nbytes)}", target, _at(address), where=where)
    return words


def store(
    address: Value,
    words: Sequence[Value],
    nbytes: int,
    where: Value | None = None,
    *,
    remote: bool = False,
) -> None:
    """Writes 1 to 16 aligned bytes."""
    space = "global" if address.kind == "l" else "shared::cluster" if remote else "shared"
    source = words if len(words) > 1 else words[0]
    emit(f"st.{space}.{_access(nbytes)}", _at(address), source, where=where)


def send(address: Value, word: Value, barrier: Value) -> None:
    """Writes a word to a CTA of the cluster, whose barrier then counts its bytes (Hopper)."""
    emit(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32",
        _at(address),
        word,
        _at(barrier),
    )


def load_matrices(address: Value, count: int, *, transpose: bool = False) -> list[Value]:
    """Reads 8 x 16 byte matrices; lane `8 * i + r` gives the address of row `r` of matrix `i`."""
    words = [Value() for _ in range(count)]
    emit(
        f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transpose}.shared.b16", words, _at(address)
    )
    return words


def store_transposed(address: Value, words: Sequence[Value]) -> None:
    """The inverse of `load_matrices` with `transpose` (Hopper)."""
    emit(f"stmatrix.sync.aligned.m8n8.x{len(words)}.trans.shared.b16", _at(address), words)


def copy_async(
    target: Value, source: Value, *, where: Value | None = None, zero_unless: Value | None = None
) -> None:
    """Starts to copy 16 bytes from global to shared memory, or to fill them with zeros."""
    size = [] if zero_unless is None else [select(zero_unless, 16, 0)]
    emit("cp.async.cg.shared.global", _at(target), _at(source), 16, *size, where=where)


def commit_copies() -> None:
    emit("cp.async.commit_group")


def wait_copies(pending: int) -> None:
    """Waits until at most this many of the thread's committed groups are unfinished."""
    emit("cp.async.wait_group", pending)


def prefetch(address: Value, nbytes: int, where: Value) -> None:
    """Starts to bring whole runs of 16 bytes into the L2 cache (Hopper)."""
    emit("cp.async.bulk.prefetch.L2.global", _at(address), nbytes, where=where)


def _box(tensor_map: Value, corner: Sequence[Int]) -> str:
    indices = [i if isinstance(i, Value) else variable(i) for i in reversed(corner)]
    return f"[{tensor_map.name}, {render(indices)}]"


def _hint(evict_first: bool) -> tuple[str, list[Value]]:
    return (".L2::cache_hint", [variable(_EVICT_FIRST, "l")]) if evict_first else ("", [])


def tma_load(
    target: Value,
    tensor_map: Value,
    corner: Sequence[Int],
    barrier: Value,
    multicast: int = 1,
    *,
    evict_first: bool = False,
) -> None:
    """Starts to copy a box to the first `multicast` CTAs of the cluster, or to this one alone.

    What lies outside the array arrives as zeros. The barrier counts the whole box (Hopper).
    """
    opcode = (
        f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    )
    operands = [_at(target), _box(tensor_map, corner), _at(barrier)]
    if multicast > 1:
        opcode += ".multicast::cluster"
        operands.append(render(variable(2**multicast - 1, "h")))
    hint, policy = _hint(evict_first)
    emit(opcode + hint, *operands, *policy)


def tma_store(
    tensor_map: Value, corner: Sequence[Int], source: Value, where: Value, *, evict_first: bool
) -> None:
    """Starts to copy a box to global memory, dropping what lies outside the array (Hopper)."""
    hint, policy = _hint(evict_first)
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group{hint}"
    emit(opcode, _box(tensor_map, corner), _at(source), *policy, where=where)
    emit("cp.async.bulk.commit_group", where=where)


def wait_tma_stores(where: Value) -> None:
    """Waits until the thread's `tma_store` calls have read their shared memory."""
    emit("cp.async.bulk.wait_group.read", 0, where=where)


def fence_for_tma() -> None:
    """Orders the thread's shared stores before a later `tma_store`."""
    emit("fence.proxy.async.shared::cta")
