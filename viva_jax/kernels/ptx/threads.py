"""Who a thread is, and how threads meet."""

from collections.abc import Callable

from viva_jax.kernels.ptx import numbers
from viva_jax.kernels.ptx.program import Int, Value, emit, op, select, until, variable


def thread_index() -> Value:
    return variable("%tid.x")


def lane_index() -> Value:
    return thread_index() % 32


def warp_index() -> Value:
    # The shuffle tells ptxas that all lanes agree, so it can use the uniform registers.
    return shuffle(thread_index() // 32, 0)


def cta_index() -> Value:
    """CTAs of one cluster are consecutive."""
    return variable("%ctaid.x")


def shuffle(value: Value, lane: Int) -> Value:
    """The value that another lane holds."""
    return op("shfl.sync.idx.b32", value, lane, 31, -1)


def kept(value: Value) -> Value:
    """The same value, in a register that ptxas must keep: it would recompute it in every loop."""
    return shuffle(value, lane_index())


def shuffle_up(value: Value, distance: int) -> Value:
    """The value of the lane that is `distance` lower, or 0 if there is none."""
    return select(lane_index() >= distance, op("shfl.sync.up.b32", value, distance, 0, -1), 0)


def shuffle_with_neighbour(value: Value, distance: int = 1) -> Value:
    """Lanes whose indices differ in the bit `distance` swap values."""
    return op("shfl.sync.bfly.b32", value, distance, 31, -1)


def maximum_of_lanes(value: Value, count: int) -> Value:
    """The unsigned maximum over each run of `count` lanes, a power of two."""
    return _butterfly(lambda a, b: op("max.u32", a, b), value, 1, count)


def warp_sum(value: Value) -> Value:
    """The sum of the lanes' float32 values."""
    return _butterfly(numbers.add, value, 1, 32)


def across_quads(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """Reduces over the eight lanes that hold one column of an MMA's result."""
    return _butterfly(combine, value, 4, 32)


def _butterfly(
    combine: Callable[[Value, Value], Value], value: Value, distance: int, stop: int
) -> Value:
    while distance < stop:
        value = combine(value, shuffle_with_neighbour(value, distance))
        distance *= 2
    return value


def transpose(pairs: Value) -> Value:
    """Transposes the 8 x 8 matrix of 16-bit values that a warp holds, two to a lane."""
    return op("movmatrix.sync.aligned.m8n8.trans.b16", pairs)


def count_lanes(condition: Value, among: Value | None = None) -> Value:
    """In how many lanes it holds: of all, or of those whose bits are set in `among`."""
    lanes = op("vote.sync.ballot.b32", condition, -1)
    return op("popc.b32", lanes if among is None else lanes & among)


def lanes_so_far() -> Value:
    """A bit for this lane, and for each before it."""
    return op("shl.b32", 2, lane_index()) - 1


def warp_total(value: Value) -> Value:
    """The sum of the lanes' integers."""
    return op("redux.sync.add.u32", value, -1)


def warp_maximum(value: Value) -> Value:
    return op("redux.sync.max.u32", value, -1)


def sync_warp() -> None:
    emit("bar.warp.sync", -1)


def sync_cta() -> None:
    emit("bar.sync", 0)


def sync_threads(barrier: Int, threads: int) -> None:
    """Meets `threads` threads at one of the barriers 1 to 15."""
    emit("bar.sync", barrier, threads)


def arrive_cluster(*, release: bool = True) -> None:
    """The first half of a barrier over the threads of the cluster that have not exited."""
    emit(f"barrier.cluster.arrive.{'release' if release else 'relaxed'}")


def wait_cluster() -> None:
    emit("barrier.cluster.wait")


def exit_where(condition: Value | None = None) -> None:
    emit("exit", where=condition)


def set_register_limit(count: int, *, increase: bool) -> None:
    """Moves registers between the warpgroups of a CTA (Hopper)."""
    emit(f"setmaxnreg.{'inc' if increase else 'dec'}.sync.aligned.u32", count)


def in_cta(address: Value, rank: Int) -> Value:
    """The same shared address in another CTA of the cluster."""
    return op("mapa.shared::cluster.u32", address, rank)


def init_barrier(barrier: Value, arrivals: int) -> None:
    emit("mbarrier.init.shared::cta.b64", f"[{barrier.name}]", arrivals)


def publish_barriers() -> None:
    """Makes initialized barriers visible to TMA and to the cluster."""
    emit("fence.mbarrier_init.release.cluster")


def arrive(barrier: Value, where: Value, rank: Value | None = None) -> None:
    """Arrives at a barrier of this CTA, or of the CTA with this rank."""
    if rank is None:
        emit("mbarrier.arrive.shared::cta.b64", "_", f"[{barrier.name}]", where=where)
    else:
        remote = in_cta(barrier, rank)
        emit("mbarrier.arrive.shared::cluster.b64", "_", f"[{remote.name}]", where=where)


def arrive_expecting(barrier: Value, nbytes: int) -> None:
    """Arrives, and makes the phase also wait for this many copied bytes."""
    emit("mbarrier.arrive.expect_tx.shared::cta.b64", "_", f"[{barrier.name}]", nbytes)


def wait_barrier(barrier: Value, parity: Int) -> None:
    """Waits until the phase with this parity has ended."""
    done = Value("p")
    with until(done):
        emit("mbarrier.try_wait.parity.shared::cta.b64", done, f"[{barrier.name}]", parity)


def elect() -> Value:
    """True in one lane of the warp (Hopper)."""
    chosen = Value("p")
    emit("elect.sync", f"_|{chosen.name}", -1)
    return chosen


def nanoseconds() -> Value:
    """The low 32 bits of the GPU's clock."""
    return variable("%globaltimer_lo")
