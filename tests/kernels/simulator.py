"""Runs a traced kernel on the CPU: all its threads in lockstep, with their memory and barriers.

It refuses an access that is out of bounds or misaligned, a warp's instruction that only some of its
lanes reach, and a read of what another warp wrote since the last barrier. Memory that was never
written holds NaN. Copies end at once, and Hopper's `wgmma` and TMA are missing.
"""

import concurrent.futures
import functools
import re

import jax
import numpy as np

from tests.kernels import instructions
from viva_jax.kernels.ptx import launch as ptx_launch
from viva_jax.kernels.ptx.program import trace

ARRAY_BITS, RANK_BITS = 40, 24  # where an address says which array it is in, and which CTA
EXITED = 2**30
OF_WARPS = ("shfl", "mma", "redux", "vote", "movmatrix", "ldmatrix", "bra.uni", "bar")

# XLA's threads flush subnormal numbers, as would any that they start. So this one starts now.
_THREAD = concurrent.futures.ThreadPoolExecutor(1)
_THREAD.submit(int).result()


@functools.cache
def _parse(line):
    guard, opcode, operands = re.fullmatch(r"(?:@(\w+) )?(\S+) (.*);", line).groups()
    groups = [re.findall(r"[-%$\w.]+", part) for part in re.findall(r"\{.*?\}|[^,\s]+", operands)]
    return guard, opcode, groups


class Machine:
    """`arrays` are the bytes of global memory, of which the first `constant` are only read."""

    def __init__(self, ctas, threads, shared_bytes, cluster=1, arrays=(), constant=0):
        self.cta, thread = np.divmod(np.arange(ctas * threads), threads)
        self.warp, self.cluster = thread // 32, cluster
        self.arrays, self.constant = arrays, constant
        self.shared = np.full((ctas, shared_bytes), 255, np.uint8)
        # For each byte, a bit for each warp that may read it; -1 lets the whole cluster.
        self.readers = np.full(self.shared.shape, -1, np.int64)
        self.registers = {"%tid.x": thread, "%ctaid.x": self.cta, "$0": 0 * thread}
        self.places = np.zeros_like(thread)

    def run(self, lines):
        """The threads that are furthest behind go first, so that all meet again after a branch."""
        labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
        while (place := self.places.min()) < len(lines):
            active = self.places == place
            self.places += active
            if lines[place].endswith(":") or lines[place].startswith("."):
                continue
            guard, opcode, groups = _parse(lines[place])
            active &= guard is None or self.registers[guard] != 0
            try:
                if opcode.startswith(OF_WARPS):
                    assert not (active.reshape(-1, 32).sum(1) % 32).any(), "a warp is divided"
                if opcode.startswith(("bra", "exit")):
                    self.places[active] = labels[groups[0][0]] if groups else EXITED
                elif active.any():
                    with np.errstate(all="ignore"):
                        self._execute(opcode, groups, active)
            except AssertionError as error:
                raise AssertionError(f"{lines[place]} {error}") from None

    def _execute(self, opcode, groups, active):
        if opcode.startswith(("bar.warp", "barrier.cluster.arrive", "cp.async.co", "cp.async.w")):
            return
        if opcode == "barrier.cluster.wait":
            return self._meet_cluster(active)
        if opcode.startswith("cp.async.bulk.prefetch"):
            for offset in range(0, int(groups[1][0]), 16):
                self._locate(False, self._value(groups[0][0]) + offset, 16, active)
            return None
        if opcode.startswith(("mbarrier", "fence")):  # in lockstep, all that was sent has arrived
            if "try_wait" in opcode:
                self._meet_cluster(active)
                self.registers[groups[0][0]] = np.ones_like(self.cta)
            return None
        if opcode.startswith("st.async"):
            groups = groups[:2]
        if opcode == "bar.sync":
            return self._meet(active, self._value(groups[0][0]), groups[1:] and int(groups[1][0]))
        sources = [self._value(word) for group in groups[1:] for word in group]
        if opcode.startswith(("st.", "cp.")):
            return self._store(opcode, self._value(groups[0][0]), sources, active)
        if opcode.startswith("ld"):
            results = self._load(opcode, len(groups[0]), sources[0], active)
        elif opcode.startswith("mapa"):
            results = [sources[0] | (sources[1] + 1) << RANK_BITS]
        else:
            results = instructions.execute(opcode, len(groups[0]), sources)
        for name, result in zip(groups[0], results, strict=True):
            before = self.registers.get(name, instructions.WORD)
            self.registers[name] = result if active.all() else np.where(active, result, before)

    def _value(self, word):
        if word not in self.registers:
            number = int(word[2:], 16) if word.startswith("0f") else int(word)
            self.registers[word] = np.full(len(self.cta), number, np.int64)
        return self.registers[word]

    def _meet(self, active, name, count):
        """A barrier within CTAs: each of its warps sees what any of them saw."""
        for cta, barrier in set(zip(self.cta[active], name[active], strict=True)):
            own = (self.cta == cta) & (self.places != EXITED)
            here = own & active & (name == barrier)
            assert here.sum() == (count or own.sum()), "is missed by some threads"
            warps = np.bitwise_or.reduce(1 << self.warp[here])
            self.readers[cta, self.readers[cta] & warps != 0] |= warps

    def _meet_cluster(self, active):
        shape = len(self.shared) // self.cluster, -1
        here = active.reshape(shape).any(1)
        assert (active | (self.places == EXITED)).reshape(shape)[here].all(), "is missed by some"
        self.readers[here.repeat(self.cluster)] = -1

    def _locate(self, shared, addresses, size, active, writes=False):
        """The memory, and the indices in it of each active thread's bytes."""
        addresses, own = addresses[active], self.cta[active]
        assert not (addresses % size).any(), "is misaligned"
        space, offsets = np.divmod(addresses, 2 ** (RANK_BITS if shared else ARRAY_BITS))
        offsets = offsets[:, None] + np.arange(size)
        if not shared:
            assert space.min() == space.max() and 0 < space[0] <= len(self.arrays), "is in no array"
            assert offsets.max() < len(self.arrays[space[0] - 1]), "is out of bounds"
            assert not writes or space[0] > self.constant, "writes to an input"
            return self.arrays[space[0] - 1], offsets
        assert offsets.max() < self.shared.shape[1], "is out of bounds"
        assert space.min() >= 0 and space.max() <= self.cluster, "is in no CTA of the cluster"
        cta = np.where(space, own - own % self.cluster + space - 1, own)[:, None]
        if writes:
            self.readers[cta, offsets] = (cta == own[:, None]) << self.warp[active, None]
        else:
            bit = np.where(cta == own[:, None], self.warp[active, None], 63)
            assert (self.readers[cta, offsets] >> bit & 1).all(), "races with a write"
        return self.shared, (cta, offsets)

    def _read(self, shared, addresses, size, active):
        data = np.zeros((len(active), size), np.uint8)
        if active.any():
            memory, indices = self._locate(shared, addresses, size, active)
            data[active] = memory[indices]
        return data

    def _load(self, opcode, count, addresses, active):
        if opcode.startswith("ld."):
            bits = int(opcode.rsplit(".", 1)[1][1:])
            data = self._read("shared" in opcode, addresses, count * bits // 8, active)
            return np.int64(data.view(f"uint{bits}").T)
        rows = self._read(True, addresses, 16, active & (np.arange(len(active)) % 32 < 8 * count))
        matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8).swapaxes(0, 1)[:count]
        matrices = np.ascontiguousarray(matrices.mT if ".trans" in opcode else matrices)
        return np.int64(matrices.view(np.uint32).reshape(count, -1))

    def _store(self, opcode, addresses, sources, active):
        if opcode.startswith("cp."):
            data = self._read(False, sources[0], 16, active & (sources[-1] == 16))
        else:
            data = np.stack(sources, 1).astype(f"uint{opcode.rsplit('.', 1)[1][1:]}").view(np.uint8)
        memory, indices = self._locate("shared" in opcode, addresses, data.shape[1], active, True)
        memory[indices] = data[active]


def run(body, inputs, outputs, launch, *, capability, name, updated=None):
    """Stands in for `ptx.launch.run`."""
    arguments, updated = ptx_launch.Arguments(), updated or {}
    with trace(capability) as program:
        body(arguments)
    names = [*inputs, *outputs, *updated]
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in [*outputs.values(), *updated.values()]]

    def simulate(*given):
        given = [np.array(array, order="C").reshape(-1).view(np.uint8) for array in given]
        blank = [np.full(a.size * a.dtype.itemsize, 255, np.uint8) for a in outputs.values()]
        arrays = [*given[: len(inputs)], *blank, *given[len(inputs) :]]
        sizes = launch.ctas, 128 * launch.warpgroups, launch.shared_bytes, launch.cluster
        machine = Machine(*sizes, arrays, len(inputs))
        for i, (array, *_) in enumerate(arguments.requests, 1):
            machine.registers[f"${i}"] = 0 * machine.cta + (names.index(array) + 1 << ARRAY_BITS)
        _THREAD.submit(machine.run, program.lines).result()
        pairs = zip(arrays[len(inputs) :], types, strict=True)
        return [data.view(like.dtype).reshape(like.shape) for data, like in pairs]

    given = [*inputs.values(), *updated.values()]
    if any(isinstance(array, jax.core.Tracer) for array in given):
        return jax.pure_callback(simulate, types, *given)
    return list(map(jax.numpy.asarray, simulate(*given)))
