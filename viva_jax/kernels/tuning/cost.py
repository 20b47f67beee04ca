"""Predicting how long a config takes, well enough to rank the candidates.

Each limit (memory, tensor cores, dequantizing, the L2 cache, latency, power) gives a time, and the
prediction is a soft maximum of those. The constants are fitted to timings of an H100 by
`benchmarks/fit.py`. Other GPUs get the same model with their own SMs and shared memory.
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from importlib import resources

from viva_jax.formats.elements import Integer
from viva_jax.kernels.device import Gpu
from viva_jax.kernels.gemm.dequantize import headroom
from viva_jax.kernels.gemm.launch import Config, kernel_for
from viva_jax.kernels.gemm.problem import GemmProblem, ceil_div
from viva_jax.kernels.gemm.sm80 import Sm80Config
from viva_jax.kernels.gemm.sm90_mainloop import Sm90Config
from viva_jax.kernels.gemm.smem import StageLayout

Constants = Mapping[str, float]

CONSTANTS: dict[str, Constants] = json.loads(
    resources.files("viva_jax.kernels.tuning").joinpath("cost.json").read_text()
)

# A cluster lies within one group of SMs. GPUs differ; these are among the least convenient.
_SM_GROUPS = (18, 18, 18, 18, 16, 16, 16, 12)

# These are within the noise of one timing, so a fit does not find them, but they show in the mean
# of many.
_UNICAST = 0.035  # what long products gain from multicasting x
_ODD_TILE = 0.06  # what weights that need no dequantizing lose if 64 does not divide a large tile
_LOOKAHEAD = 0.04  # what it gains; a tile in two parts spends that on its second wait
_CACHED_X_BYTES = 12e6  # each half of the L2 cache keeps its own copy, beside passing weights

_HALF_TILE = 0.65  # of the time of a whole one, since it reads as much of the weight


def microseconds(problem: GemmProblem, config: Config, gpu: Gpu) -> float:
    return predict(Load.of(problem, config, gpu), CONSTANTS[family(problem, config)])


def family(problem: GemmProblem, config: Config) -> str:
    """Which constants apply."""
    if problem.encoding is None and not problem.promotes:
        return config.name
    # Under four bits, instructions bind sooner than memory.
    kind = "narrow" if problem.encoding and problem.encoding.layout.bits < 4 else ""
    kind = "promoting" if problem.promotes else "transposed" if problem.transposed else kind
    return own if (own := f"{kind} {config.name}") in CONSTANTS else config.name


@dataclasses.dataclass(frozen=True)
class Load:
    """What a config asks of the GPU, apart from any constant.

    Attributes:
        problem: The GEMM.
        config: The config.
        tiles: Of 16 outputs, in a CTA.
        items: Tiles of the result, each for one cluster or CTA.
        places: How many of those the SMs take at once, with one CTA each.
        resident: CTAs that fit one SM.
        tile_bytes: Of the weights, for one tile and 64 inputs.
        megabytes: Of weights, read from memory.
        rereads: How often an expert is read again for another tile of its rows, on average.
        dequantizing: Instructions that make one register of a left operand.
    """

    problem: GemmProblem
    config: Config
    tiles: int
    items: int
    places: int
    resident: int
    tile_bytes: float
    megabytes: float
    rereads: float
    dequantizing: float

    @classmethod
    def of(cls, p: GemmProblem, cfg: Config, gpu: Gpu) -> "Load":
        launch = kernel_for(p, cfg).launch
        if isinstance(cfg, Sm90Config):
            tiles, multicast, registers = 4 * cfg.subtiles * cfg.consumers, cfg.multicast, 255
        else:
            tiles, multicast = cfg.warp_tiles * cfg.warps_n, 1
            registers = min(
                255, 40 + cfg.warp_tiles * p.weights * (cfg.tile_m // 2 + 4) + cfg.tile_m // 2
            )
        used = _used_experts(p)
        rows = ceil_div(p.tokens, cfg.tile_m)
        if p.experts is not None:  # routing is uneven: take the sizes to be exponential
            rows = round(used / -math.expm1(-cfg.tile_m * used / p.tokens))
        places = gpu.sms // launch.cluster
        if launch.cluster > 2:
            places = sum(sms // launch.cluster for sms in _SM_GROUPS) * gpu.sms // sum(_SM_GROUPS)
        by_memory = gpu.sm_shared_bytes // (launch.shared_bytes + 2048)
        tile_bytes = StageLayout(p, 16, 4).copied_bytes / 64 * p.weights
        return cls(
            problem=p,
            config=cfg,
            tiles=tiles,
            items=rows * ceil_div(p.tiles, tiles * multicast),
            places=places,
            resident=max(1, min(by_memory, 512 // (launch.warpgroups * registers))),
            tile_bytes=tile_bytes,
            megabytes=tile_bytes * p.tiles * p.k_blocks * used / 1e6,
            rereads=0 if p.experts is None else min(2, rows / used - 1),
            dequantizing=_dequantizing(p),
        )


def predict(load: Load, c: Constants) -> float:
    cfg = load.config
    return _sm90(load, cfg, c) if isinstance(cfg, Sm90Config) else _sm80(load, cfg, c)


def _used_experts(p: GemmProblem) -> float:
    return 1 if p.experts is None else p.experts * (1 - (1 - 1 / p.experts) ** p.tokens)


def _dequantizing(p: GemmProblem) -> float:
    filling = 2 + 9 * p.pruned if p.transposed and p.encoding else 0
    if p.element is None:
        return filling
    if p.eight_bit:
        by_code = (
            1 if p.element.bits == 8 else 7 if p.uses_table else 4 if p.kind == "e4m3" else 1.5
        )
        return by_code + 1.5 * p.zero_points + 2.5 * p.sparse
    if p.transposed:
        return filling + 5
    scaling = 1 + 24 / p.group_size if p.group_size else 0
    if p.uses_table:
        return 3 + scaling
    if isinstance(p.element, Integer):
        unfolding = (7 / 8 if p.sparse else 5 / 16) * (p.element.bits == 3)
        if headroom(p) > 1:
            return 2.5 + unfolding + 2 * max(0, scaling - 1)
        return (2.75 if p.element.bits <= 4 else 3.5) + unfolding + scaling
    return 4 + scaling


def _soft_max(sharpness: float, *times: float) -> float:
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def _reading(load: Load, c: Constants) -> float:
    return load.megabytes * (1 + load.rereads * c["reread"]) / c["terabytes"]


def _sm90(load: Load, cfg: Sm90Config, c: Constants) -> float:
    """Times within a step and a tile are in cycles."""
    p = load.problem
    own = cfg.subtiles * p.weights * p.mmas_per_k_block * cfg.k_blocks  # MMAs of a consumer's step
    mmas, overlap = own * cfg.consumers, cfg.overlaps(p)
    x_bytes = cfg.tile_m * 64 * p.x_itemsize * cfg.k_blocks
    w_bytes = load.tiles * load.tile_bytes * cfg.k_blocks
    fetched = x_bytes / cfg.multicast * (c["shared_copy"] if cfg.multicast > 1 else 1) + w_bytes
    shared = mmas * cfg.tile_m * p.x_bytes_per_mma + 2 * w_bytes + x_bytes
    mma, dequantize = cfg.tile_m / 2 + c["mma"], load.dequantizing * c["dequantize"]
    chain = own * (_soft_max(c["overlap"], mma, dequantize) if overlap else mma + dequantize)
    promoting = 0.0  # a consumer's cycles in a step
    if p.promotes:
        runs = cfg.commit_groups * cfg.subtiles * p.weights
        each = c["promote"] + c["promote_integer"] * (p.kind == "s8")
        promoting = runs * cfg.tile_m * (each + c["promote_x"] * bool(p.input_group_size))
        chain += promoting + runs * c["promote_wait"]
    step = _soft_max(
        c["step_sharpness"],
        mmas * mma,
        mmas * dequantize + cfg.consumers * (c["step_issue"] + promoting),
        chain + cfg.commit_groups * c["commit"] + c["step"] + c["drain"] * (not overlap),
        shared / c["shared_rate"],
        fetched / c["l2_rate"],
        c["latency"] * (c["shared_latency"] if cfg.multicast > 1 else 1) / (cfg.stages - 1),
    )
    steps = ceil_div(p.k_blocks, cfg.k_blocks * cfg.unroll * cfg.split_k) * cfg.unroll
    results = load.tiles * cfg.tile_m
    if cfg.split_k == 1:
        finish = c["tile"] + results * c["result"]
    else:
        finish = c["split"] + results * (c["split_result"] + c["split_store"] / cfg.split_k)
    waves = ceil_div(load.items, load.places) - (1 - _HALF_TILE) * bool(cfg.halved)
    restarts = (waves - 1) * c["restart"] * (cfg.split_k > 1)
    timed = (waves * (steps * step + finish) + restarts) / c["cycles_per_us"]
    # Under the power limit idle SMs cost nothing, and every byte that moves does.
    energy = mmas * (cfg.tile_m / 2 * c["mma_energy"] + load.dequantizing * c["dequantize_energy"])
    energy += (x_bytes / cfg.multicast + w_bytes) * c["l2_energy"] + shared * c["shared_energy"]
    energy += cfg.consumers * promoting * c.get("promote_energy", 0)
    powered = load.items / load.places * steps * energy / c["cycles_per_us"]
    start = (
        c["start"]
        + c["cluster"] * (cfg.multicast > 1)
        + c["first_stage"] * (x_bytes + w_bytes) / 1e5
    )
    time = start + _soft_max(c["sharpness"], timed, powered, _reading(load, c))
    time *= 1 - _LOOKAHEAD * (cfg.lookahead and cfg.promoted_m == cfg.tile_m)
    return time * (1 + _unicast(load, cfg, waves) * min(1, time / 500) + _odd_tile(p, cfg))


def _unicast(load: Load, cfg: Sm90Config, waves: float) -> float:
    p = load.problem
    if cfg.multicast > 1 or cfg.tile_m < 128:
        return 0
    if p.encoding is None and (p.experts is not None or p.weights > 1):  # these gain nothing
        return 0
    # Narrow sparse tiles ask most for x, which hurts once waves read it again from memory.
    evicted = waves > 1 and p.tokens * p.x_width * p.x_itemsize > _CACHED_X_BYTES
    return _UNICAST * ((16 / load.tiles) ** 2 if p.sparse and evicted else 1)


def _odd_tile(p: GemmProblem, cfg: Sm90Config) -> float:
    odd = cfg.tile_m > 128 and cfg.tile_m % 64 != 0
    return _ODD_TILE * (odd and p.element is None and p.tokens >= 512 * (p.experts or 1))


def _sm80(load: Load, cfg: Sm80Config, c: Constants) -> float:
    p, warps = load.problem, cfg.warps_n * cfg.warps_k
    per_sm = ceil_div(load.items, load.places)
    together = min(per_sm, load.resident)
    steps = ceil_div(p.k_blocks // cfg.k_blocks, cfg.warps_k * cfg.split_k)
    operands = cfg.warp_tiles * p.weights * p.mmas_per_k_block * cfg.k_blocks  # of a warp in a step
    mmas, rows = operands * cfg.tile_m / 8, min(cfg.tile_m, ceil_div(p.tokens, p.experts or 1))
    x_bytes = 64 * p.x_itemsize * cfg.k_blocks * cfg.tile_m
    w_bytes = cfg.warp_tiles * load.tile_bytes * cfg.k_blocks
    fetched = w_bytes + x_bytes * rows / cfg.tile_m / cfg.warps_n * c["x_weight"]
    issue = operands * load.dequantizing * c["dequantize"] + mmas * c["mma_issue"] + c["step_issue"]
    issue += (x_bytes + w_bytes) / 512 * c["load_issue"] + fetched / 512 * c["copy_issue"]
    busy = _soft_max(c["step_sharpness"], issue, mmas * c["mma"]) / 4
    alone = issue * c["stall"] + mmas * c["mma_stall"] + c["step"] + c["sync"] * (cfg.warps_n > 1)
    rounds = per_sm / together if per_sm > 2 * together else ceil_div(per_sm, together)
    results = load.tiles * cfg.tile_m * p.weights
    finish = c["tile"] + results * (c["result"] + c["partial"] * cfg.warps_k * (cfg.warps_k > 1))
    chain = steps * _soft_max(c["step_sharpness"], alone, c["latency"] / (cfg.stages - 1))
    cycles = _soft_max(
        c["sharpness"],
        per_sm * warps * steps * busy,
        per_sm * warps * steps * fetched / c["l2_rate"],
        rounds * chain + (rounds - 1) * (finish + c["restart"]),
        _reading(load, c) * 1800,
    )
    queued = together * warps * min(steps, cfg.stages - 1) * fetched
    tail = finish + c["tail"] * alone + c["tail_busy"] * busy * warps * together
    start = c["start"] + c["cluster"] * (cfg.split_k > 1) + c["queued"] * queued / 1e5
    return start + c["per_warp"] * warps * together + (cycles + tail) / 1800
