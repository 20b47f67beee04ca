"""The configs that can run a GEMM problem on a GPU."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import TypeVar

from viva_jax.kernels.device import Gpu
from viva_jax.kernels.gemm.launch import Config, kernel_for
from viva_jax.kernels.gemm.problem import GemmProblem, ceil_div
from viva_jax.kernels.gemm.sm80 import Sm80Config
from viva_jax.kernels.gemm.sm90_mainloop import REGISTERS, WGMMA_M, Sm90Config
from viva_jax.weights.layout import BLOCK, TILE

T = TypeVar("T", Sm80Config, Sm90Config)

_SMALLEST = Sm80Config(16, 64, 64, warps_n=4, warps_k=1, stages=3)  # fits any problem


def candidates(problem: GemmProblem, gpu: Gpu) -> list[Config]:
    """Those worth considering, in no order, for a problem that `api.judge` accepts."""
    found: list[Config | None] = []
    if gpu.hopper:
        found += _sm90(problem, gpu)
        # TMA reads the short rows of a plain weight better than warps do, and
        # Hopper has sparse fp8 MMAs only for warpgroups: for warps ptxas emulates them.
        slow = problem.encoding is None or (problem.sparse and problem.kind == "e4m3")
        if not slow and rows_per_expert(problem) <= 32:
            found += _streaming(problem, gpu)
    else:
        smallest = dataclasses.replace(_SMALLEST, tile_n=256) if problem.transposed else _SMALLEST
        found += [*_tiled(problem, gpu), smallest]
        if rows_per_expert(problem) <= 128:
            found += _streaming(problem, gpu)
    return list(dict.fromkeys(config for config in found if config is not None))


def rows_per_expert(problem: GemmProblem) -> int:
    return ceil_div(problem.tokens, problem.experts or 1)


def _token_tiles(problem: GemmProblem, sizes: tuple[int, ...]) -> list[int]:
    """The sizes up to the first that holds an expert's rows, which may be above their mean."""
    rows = problem.tokens if problem.experts is None else 4 * rows_per_expert(problem)
    enough = next((size for size in sizes if size >= min(rows, problem.tokens)), sizes[-1])
    return [size for size in sizes if enough // 4 <= size <= enough]


def _deepest(problem: GemmProblem, config: T, shared_bytes: int) -> T | None:
    """The config with as many of its stages as fit."""
    for stages in range(config.stages, 1, -1):
        config = dataclasses.replace(config, stages=stages)
        kernel = kernel_for(problem, config)
        if not kernel.is_valid:
            break
        if kernel.launch.shared_bytes <= shared_bytes:
            return config
    return None


def _streaming(p: GemmProblem, gpu: Gpu) -> Iterator[Config | None]:
    """Few tokens: slices split the inputs, and the outputs are dealt evenly to the SMs."""
    for tile_m, (warps_n, warps_k), split_k, per_sm in itertools.product(
        _token_tiles(p, (8, 16, 32))[-1 if p.experts is None else -3 :],
        ((1, 4), (1, 8), (1, 16), (2, 4), (2, 8), (4, 2), (4, 4)),
        (1, 2) if gpu.hopper and p.experts is None else (1,),
        (1, 2, 4),
    ):
        warps = warps_n * warps_k
        registers = min(255, 2048 // (warps * per_sm))
        most = min(8, (registers - 48) // ((tile_m // 2 + 6) * p.weights), p.tiles)
        if most < 1 or (split_k * warps_k > max(p.k_blocks, 4)):
            continue
        share = ceil_div(p.tiles * p.row_tiles(tile_m) * split_k, gpu.sms * per_sm * warps_n)
        tiles = ceil_div(share, ceil_div(share, most))
        if p.experts is not None:
            tiles = 2 ** (tiles.bit_length() - 1)
        if p.transposed:  # a warp takes one k-block of the weight
            if most < 4:
                continue
            tiles = 4
        for k_blocks, stages in itertools.product((1, 2, 4), (2, 3, 4)):
            if k_blocks == 1 or (
                k_blocks * tiles * p.weights <= 8 and p.k_blocks >= 4 * k_blocks * warps_k
            ):
                config = Sm80Config(
                    tile_m,
                    TILE * tiles * warps_n,
                    BLOCK * k_blocks,
                    warps_n,
                    warps_k,
                    stages,
                    split_k,
                )
                yield _deepest(
                    p, config, min(gpu.shared_bytes, gpu.sm_shared_bytes // per_sm - 2048)
                )


def _tiled(p: GemmProblem, gpu: Gpu) -> Iterator[Config | None]:
    """Many tokens without `wgmma`: large slices, and as many accumulators as registers hold."""
    if rows_per_expert(p) <= 16:
        return
    for tile_m, acc, (warps_n, warps_k), k_blocks in itertools.product(
        _token_tiles(p, (32, 64, 96, 128, 160)),
        (64, 128, 192),
        ((4, 1), (8, 1), (4, 2), (2, 4)),
        (1, 2),
    ):
        # Dequantizing takes registers too, and beside this many a fourth tile spills.
        each = tile_m // 2 * p.weights
        tiles = min(p.tiles, 4 if acc <= 128 else 3 // p.weights, acc // each)
        late = min(8, tile_m // 16) // (1 + p.sparse) if tile_m > 32 and tiles * each <= 160 else 0
        late *= not p.scales_partials
        if tiles:
            config = Sm80Config(
                tile_m, TILE * tiles * warps_n, BLOCK * k_blocks, warps_n, warps_k, 4, late=late
            )
            found = _deepest(p, config, gpu.shared_bytes)
            fewest = 2 if late and k_blocks == 2 else 3  # `late` refills a step earlier
            yield found if found is not None and found.stages >= fewest else None


def _sm90(p: GemmProblem, gpu: Gpu) -> Iterator[Config | None]:
    sizes = (16, 32, 48, 64, 96, 128, 144, 160, 176, 192, 208, 224, 256)
    for tile_m, (subtiles, consumers), k_blocks, (multicast, split_k) in itertools.product(
        _token_tiles(p, sizes),
        ((1, 1), (1, 2), (2, 2), (1, 3), (1, 4)),
        (1, 2, 4),
        ((1, 1), (2, 1), (1, 2), (1, 3), (1, 4), (1, 5), (1, 7)),
    ):
        tile_n, rows = WGMMA_M * subtiles * consumers, p.row_tiles(tile_m)
        tiles = rows * ceil_div(p.outputs, tile_n)
        if (
            (split_k > 1 and (tiles * split_k > gpu.sms or p.k_blocks < 4 * split_k * k_blocks))
            or (multicast > 1 and (tile_m < 64 or p.outputs <= tile_n))
            or (k_blocks > 2 and tile_m > 64 and not (p.promotes and p.eight_bit))
            or (p.promotes and p.eight_bit and tile_m < 128 and rows_per_expert(p) >= 1024)
            or (consumers == 1 and tiles * split_k > 2 * gpu.sms)
        ):
            continue
        places = gpu.sms // multicast
        waves, rest = divmod(rows * ceil_div(p.outputs, tile_n * multicast), places)
        idle = p.experts is None and 1 <= waves <= 12 and 2 * rest <= places
        shape = Sm90Config(
            tile_m,
            tile_n,
            BLOCK * k_blocks,
            consumers,
            stages=8,
            multicast=multicast,
            split_k=split_k,
            # A wave of CTAs that holds whole columns reads each part of the weight only once.
            raster_group=1 if p.experts is None and rows <= 12 else 8,
            max_ctas=places * multicast,
            halved=rest if idle and tile_m in (128, 192, 256) else 0,
        )
        for commit_groups, unroll in _groupings(p, shape):
            config = dataclasses.replace(shape, commit_groups=commit_groups, unroll=unroll)
            found = _deepest(p, config, gpu.shared_bytes)
            yield found if found is not None and found.stages >= 3 else None
        if _may_look_ahead(p, shape):
            runs = shape.tile_k // p.promotion_k
            config = dataclasses.replace(shape, commit_groups=runs, lookahead=1)
            yield _deepest(p, config, gpu.shared_bytes)


def _may_look_ahead(p: GemmProblem, cfg: Sm90Config) -> bool:
    """It pays for a lone, tall subtile, unless the scales of `x` need its registers."""
    lone = (cfg.tile_n, cfg.tile_k, cfg.consumers, cfg.split_k, p.weights) == (128, 128, 2, 1, 1)
    # Two parts gain only by sharing what is dequantized, and dense int8 takes next to nothing.
    shares = p.element is not None and (p.sparse or p.kind == "e4m3")
    tall = cfg.tile_m == 192 or (cfg.tile_m == 256 and shares)
    return lone and tall and p.scales_partials and not p.input_group_size


def _groupings(p: GemmProblem, cfg: Sm90Config) -> list[tuple[int, int]]:
    """The `commit_groups` and `unroll` that fit the registers, or ptxas would serialize."""
    operands = cfg.subtiles * p.weights
    acc = operands * cfg.tile_m // 2
    spare = REGISTERS[cfg.consumers][1] - acc - 32
    from_registers = p.element is not None or (p.pruned and p.transposed)
    if p.promotes:
        # A commit group is summed apart, and all its operands are in registers at once.
        inputs = min(cfg.tile_k, BLOCK if from_registers and not p.eight_bit else p.promotion_k)
        needed = cfg.tile_m // 2 + from_registers * (8 if p.eight_bit else 32)
        return [(cfg.tile_k // inputs, 1)] if spare >= needed else []
    if not from_registers:
        overlapped = [(1, 2) if cfg.k_blocks == 1 else (2, 1)] if p.sparse else []
        return [(1, 1), *overlapped] if spare >= 0 else []
    crowded = cfg.short_tile_m(p) or (acc >= 160 and cfg.k_blocks > 1 and not p.sparse)
    # Two commit groups of dequantized operands, of four registers each, are alive at once.
    mmas, most = cfg.k_blocks * p.mmas_per_k_block, min(8, (spare - (16 if crowded else 8)) // 8)
    if p.sparse and cfg.k_blocks == 1:
        return [(1, 1)] if operands <= most else []
    return [(n, 1) for n in (2, 4, 8) if mmas % n == 0 and operands * mmas // n <= most][:2]
