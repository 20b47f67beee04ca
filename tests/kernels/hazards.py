"""Reads machine code for registers that are touched while a warpgroup MMA still uses them.

ptxas is supposed to keep such accesses on the right side of each wait, and does not always.
A fault of this kind corrupts a result only now and then, so running the kernel may miss it.
"""

import re

_REGISTER = re.compile(r"(?<![A-Z])R(\d+)(\.64)?")
_NO_RESULT = ("ST", "BRA", "BAR", "SYNCS", "WARP", "UTMA", "RED", "R2UR", "U", "VOTEU", "BS")


def _run(first, count):
    return set(range(int(first), int(first) + count))


def _mma_registers(opcode, operands):
    """Its sums, and its other registers: a left operand of four, and a word of metadata."""
    names = [
        match[1] if (match := _REGISTER.fullmatch(o.split(".")[0])) else None for o in operands
    ]
    sums = _run(names[0], int(re.search(r"64x(\d+)x", opcode)[1]) // 2)
    read = _run(names[1], 4) if names[1] else set()
    return sums, read | {int(name) for name in names[2:] if name and name != names[0]}


def _written(opcode, operands):
    registers = [o for o in operands[:2] if _REGISTER.match(o)]
    if opcode.startswith(_NO_RESULT) or "SETP" in opcode or not registers:
        return set()
    wide = {".128": 4, "88.4": 4, "88.2": 2, ".64": 2, "WIDE": 2, "CS2R": 2}
    count = next((n for mark, n in wide.items() if mark in opcode), 1)
    return _run(_REGISTER.match(registers[0])[1], count)


def hazards(listing):
    """The offending instructions of an nvdisasm listing, found by following every branch."""
    lines = [re.sub(r"/\*.*?\*/|;.*", "", line).strip() for line in listing.splitlines()]
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    nothing = (frozenset(), frozenset())
    found, seen, to_visit = set(), set(), [(0, (), nothing)]
    while to_visit:
        state = i, committed, open_group = to_visit.pop()
        if state in seen or i >= len(lines):
            continue
        seen.add(state)
        line = lines[i]
        opcode, _, rest = re.sub(r"^@\S+ ", "", line).partition(" ")
        operands = rest.split(", ")
        if "GMMA" in opcode:
            sums, read = _mma_registers(opcode, operands)
            open_group = (open_group[0] | sums, open_group[1] | read)
            if "gsb0" in rest:
                committed, open_group = (*committed[-7:], open_group), nothing
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            pending = int(operands[-1], 16)
            committed = committed[-pending:] if pending else ()
        elif not line.startswith((".", "//")):
            used, written = (
                {int(m[1]) for m in _REGISTER.finditer(rest)},
                _written(opcode, operands),
            )
            if any(used & sums or written & read for sums, read in (*committed, open_group)):
                found.add(line)
        if opcode.startswith("BRA"):
            to_visit.append((labels[re.search(r"`\((.*)\)", rest)[1]], committed, open_group))
        jumps = opcode in ("BRA", "EXIT") and not line.startswith("@") and len(operands) == 1
        if not jumps:
            to_visit.append((i + 1, committed, open_group))
    return sorted(found)
