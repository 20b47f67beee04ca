import itertools

import numpy as np
import pytest

import viva_jax as vj
from viva_jax.streaming import tiling as tilings
from viva_jax.streaming.tiling import Extent, Problem, Tiling


def choose(m, k, n, budget, **more):
    problem = Problem(Extent(m, n, k), 4, 4, 0, 4, **more)
    return tilings.fastest(problem, (None, None, None), int(budget), 1.0)


def test_a_tall_a_goes_by_rows_and_a_wide_b_by_columns():
    rows, columns, depth = choose(100_000, 1000, 1000, 1e9).counts
    assert rows > 1 and columns == depth == 1
    rows, columns, depth = choose(1000, 1000, 10_000, 1e9).counts
    assert columns > 1 and rows == depth == 1


def test_a_long_sum_is_cut_so_that_each_operand_crosses_once():
    rows, columns, depth = choose(1000, 10**8, 1000, 1e9).counts
    assert rows == columns == 1 and depth > 1


def test_two_large_operands_cross_only_a_few_times():
    tiling = choose(32768, 32768, 32768, 4e9)
    crossed = sum(tiling._uploads(name) * tiling._block_bytes(name) for name in "ab")
    assert tiling.buffer_bytes <= 4e9
    assert crossed <= 4 * 4 * 32768**2


def test_every_device_gets_a_share():
    assert choose(100_000, 1000, 1000, 1e9, devices=4).devices == 4


@pytest.mark.parametrize(("held", "band", "devices"), [("a", 2, 1), ("b", 3, 2), ("a", 1, 9)])
def test_each_chunk_is_computed_once(held, band, devices):
    problem = Problem(Extent(70, 50, 48), 4, 4, 0, 4, devices=devices)
    tiling = Tiling(problem, Extent(16, 16, 48), held, band)
    steps = [index for device in range(tiling.devices) for index in tiling.steps(device)]
    assert sorted(steps) == list(itertools.product(range(5), range(4), [0]))


@pytest.mark.parametrize("held", ["a", "b"])
def test_a_band_stays_while_the_other_operand_passes(link, monkeypatch, held):
    def banded(problem, *rest):
        return Tiling(problem, Extent(8, 8, 8), held, band=2)

    monkeypatch.setattr(tilings, "fastest", banded)
    a = np.random.default_rng(0).integers(-9, 9, (40, 8)).astype(np.float32)
    timeline = vj.Timeline()
    np.testing.assert_array_equal(vj.stream_gemm(a, a[::-1].T, timeline=timeline), a @ a[::-1].T)
    uploaded = sum(span.nbytes for span in timeline.spans if span.stage == "upload")
    assert uploaded == (1 + 3) * a.nbytes  # one operand once, the other once for each band
