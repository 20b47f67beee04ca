"""The options of distillation, and what those that are left out come to."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax.sharding import Mesh

from viva_jax.arguments import read_amount, read_count, read_positive
from viva_jax.conversion.report import require_report
from viva_jax.models.architecture.block import Weights
from viva_jax.models.calibration.distillation.curve import LossCurve
from viva_jax.models.calibration.distillation.trainable import Rates
from viva_jax.models.calibration.mesh import from_hosts
from viva_jax.planning.budget import MemoryBudget
from viva_jax.weights.leaves import tree_bytes
from viva_jax.weights.weight import CompressedWeight

MODES = ("all", "scales")
CPU_WINDOWS = 256
# An accelerator's default budget keeps tokens times weights at this, within bounds.
WORK, FEWEST_TOKENS, MOST_TOKENS = 2**51, 2**20, 2**24
# A batch grows with the budget once there are this many steps, up to a full one.
STEPS, FULL_BATCH = 400, 2**14
RATES = Rates(codes=0.008, scales=0.0015)  # for a full batch
# An offset, its gradient, two moments and the teacher's weight; and their share of a device.
BYTES_PER_CODE, MEMORY_SHARE = 18, 0.5


class Schedule(NamedTuple):
    """`steps` of `batch_size` windows each."""

    steps: int
    batch_size: int
    train: str
    rates: Rates

    def pace(self, done: int) -> float:
        """The size of a step, which rises briefly and then falls to zero."""
        warm_up = min(max(self.steps // 20, 1), 20)
        return min((done + 1) / warm_up, 1) * (1 - done / self.steps)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options that `distill` documents, checked."""

    tokens: float | None = None
    train: str | None = None
    batch_size: int | None = None
    rate: float = 1.0
    sample: bool = True
    report: Callable[[LossCurve], Any] | None = None

    def __post_init__(self) -> None:
        if self.tokens is not None and not read_amount("tokens", self.tokens, "tokens"):
            raise ValueError("tokens must be at least 1, not 0")
        if self.train is not None and self.train not in MODES:
            raise ValueError(f"unknown train {self.train!r}; choose {' or '.join(MODES)}")
        if self.batch_size is not None:
            read_count("batch_size", self.batch_size)
        read_positive("rate", self.rate)
        require_report(self.report)

    @classmethod
    def of(cls, distill: Any, length: int) -> "Settings | None":
        """Reads `calibrate`'s option, for windows of `length` tokens."""
        if isinstance(distill, bool):
            return cls() if distill else None
        if not isinstance(distill, Mapping):
            windows = read_count("distill, a number of windows,", distill, least=0)
            return cls(windows * length) if windows else None
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in distill if name not in names]:
            raise ValueError(f"distill has no option {unknown[0]!r}; it has {', '.join(names)}")
        return cls(**distill)

    @property
    def identity(self) -> str:
        """All that decides the result."""
        return repr(dataclasses.replace(self, report=None))

    def require_fits(self, mesh: Mesh) -> None:
        if self.batch_size is not None and self.batch_size % mesh.size:
            raise ValueError(
                f"batch_size must be a multiple of the mesh's {mesh.size} devices, "
                f"not {self.batch_size}"
            )

    def schedule(self, student: Weights, length: int, mesh: Mesh) -> Schedule:
        """For windows of `length` tokens. Every host comes to the same one."""
        device, size = mesh.local_devices[0], sum(w.size for w in student.values())
        default = min(max(WORK // size, FEWEST_TOKENS), MOST_TOKENS)
        tokens = self.tokens or (CPU_WINDOWS * length if device.platform == "cpu" else default)
        windows = math.ceil(tokens / length)
        batch = max(min(windows // STEPS, FULL_BATCH // length), 1)
        batch = self.batch_size or batch + -batch % mesh.size
        # A smaller batch is noisier. A scale's gradient is a sum over many weights, and less so.
        share = min(batch * length / FULL_BATCH, 1)
        rates = Rates(self.rate * RATES.codes * share**0.5, RATES.scales * share**0.25)
        steps = -(-windows // batch)
        weights = [w for w in student.values() if isinstance(w, CompressedWeight)]
        # The pace averages a half, and a code changes once it has moved by half a grid step.
        useful = rates.codes * steps > 1 or any(w.format is None for w in weights)
        train = self.train or ("all" if useful and _fits(weights, mesh) else "scales")
        return Schedule(steps, batch, train, rates)


def _fits(weights: list[CompressedWeight], mesh: Mesh) -> bool:
    """Whether every host has room to train the codes."""
    needed = BYTES_PER_CODE * sum(w.size for w in weights) + tree_bytes(weights)
    room = MEMORY_SHARE * MemoryBudget.for_device(mesh.local_devices[0]).total_bytes
    return bool(from_hosts(needed / mesh.size <= room, mesh).all())
