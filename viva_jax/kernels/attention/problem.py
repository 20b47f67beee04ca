"""What the decode kernel is asked to do, and how its CTAs share that out."""

import dataclasses
from typing import NamedTuple

from viva_jax.kernels.device import Gpu
from viva_jax.kernels.gemm.problem import ceil_div
from viva_jax.kernels.ptx.numbers import HALVES

TILE = 16  # the tokens that a warp takes in a turn
MOST_HEADS = 8  # the query heads of a CTA, which are the columns of its MMAs
_MOST_WIDTH = 256
_LARGEST_CLUSTER = 8
# A warp keeps a tile's loads in flight. So many on each SM cover the memory's latency.
_WARPS_AN_SM = 8
# Merging parts takes a launch of XLA's. Beside a cluster, fewer are not worth that.
_FEWEST_PARTS = 4


class Extra(NamedTuple):
    """An optional operand of floats: `width` of them for each head, or for all alike."""

    dtype: str
    per_head: bool


@dataclasses.dataclass(frozen=True)
class DecodeProblem:
    """One new token for each row of a cache. The fields are named as in `vj.attention`.

    Attributes:
        dtype: Of q, k, v and the result, and of the cache unless that has a `cache_format`.
        angles: How many RoPE has; 0 for none.
    """

    batch: int
    heads: int
    kv_heads: int
    width: int
    capacity: int
    dtype: str
    scale: float
    cache_format: str | None = None
    angles: int = 0
    window: int | None = None
    soft_cap: float | None = None
    norm_eps: float = 1e-6
    q_norm: Extra | None = None
    k_norm: Extra | None = None
    sinks: Extra | None = None

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def teams_per_group(self) -> int:
        """A *team* is the CTAs that serve the same query heads of one row."""
        return ceil_div(self.group, MOST_HEADS)

    @property
    def team_heads(self) -> int:
        return ceil_div(self.group, self.teams_per_group)

    @property
    def teams(self) -> int:
        return self.batch * self.kv_heads * self.teams_per_group

    @property
    def itemsize(self) -> int:
        """Of the cache."""
        return 1 if self.cache_format else 2

    def runs_on(self, gpu: Gpu) -> bool:
        extras = (extra.dtype for extra in (self.q_norm, self.k_norm, self.sinks) if extra)
        return (
            self.dtype in HALVES
            and all(dtype in (*HALVES, "float32") for dtype in extras)
            and self.width % 32 == 0
            and self.width <= _MOST_WIDTH
            and self.batch * max(self.kv_heads * self.capacity, 3 * self.heads * self.width) < 2**30
            and (self.cache_format != "fp8" or gpu.capability >= 89)
        )


class DecodeConfig(NamedTuple):
    """A team has `parts` clusters of `cluster` CTAs. All its warps take the tiles in turns."""

    warpgroups: int = 1
    cluster: int = 1
    parts: int = 1

    @property
    def warps(self) -> int:
        return 4 * self.warpgroups

    @property
    def splits(self) -> int:
        return self.cluster * self.parts


def choose_config(p: DecodeProblem, gpu: Gpu) -> DecodeConfig:
    """Splits the context until the GPU is full, or each warp has one tile."""
    tiles = ceil_div(min(p.capacity, p.window or p.capacity), TILE)
    warps = min(1 << (tiles - 1).bit_length(), gpu.sms * _WARPS_AN_SM // p.teams)
    if warps < 8:
        return DecodeConfig()
    splits = warps // 8
    if not gpu.hopper:
        return DecodeConfig(2, parts=splits)
    cluster = min(_LARGEST_CLUSTER, 2 ** (splits.bit_length() - 1))
    return DecodeConfig(2, cluster, splits // cluster if splits >= _FEWEST_PARTS * cluster else 1)
