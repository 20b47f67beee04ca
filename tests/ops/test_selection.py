"""Top-k and top-p against a sort: on XLA, in the simulator, and on a GPU if there is one."""

import jax
import numpy as np
import pytest

from tests.kernels.offline import GPUS
from viva_jax.kernels.api import MOST_TOKENS
from viva_jax.ops import selection

CASES = [(False, 1), (False, 50), (False, 2**31 - 1), (True, 1e-6), (True, 0.9)]


def assert_like_a_sort(tokens, nucleus, amount):
    logits = np.float32(3 * np.random.default_rng(0).standard_normal((2, tokens)))
    logits[1] = np.where(logits[1] < -1, -np.inf, np.round(logits[1] * 3) / 3)  # ties
    logits -= logits.max(1, keepdims=True)
    keep = jax.jit(lambda *given: selection.likeliest(*given, nucleus=nucleus))
    for row, found in zip(logits, np.asarray(keep(logits, np.float32(amount))), strict=True):
        falling = -np.sort(-np.float64(row))
        weights = np.exp(falling) / np.exp(falling).sum() if nucleus else np.ones(tokens)
        betters = np.append(0, weights.cumsum())[np.searchsorted(-falling, -row)]
        sure = abs(betters - amount) > 5e-7 * nucleus  # float32 sums
        expected = np.where(betters < amount, row, -np.inf)
        np.testing.assert_array_equal(found[sure], expected[sure])


@pytest.mark.parametrize(("nucleus", "amount"), CASES)
def test_on_any_device(nucleus, amount):
    assert_like_a_sort(1001, nucleus, amount)


@pytest.mark.parametrize(("nucleus", "amount"), CASES[1::3])
def test_in_the_simulator(simulated, nucleus, amount):
    assert_like_a_sort(5001, nucleus, amount)
    assert set(simulated) == {"viva_jax_select"}


def test_the_first_check_on_another_gpu_passes(simulated):
    assert selection.failure(selection.Plan(True, GPUS["H100"])) is None


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [128256, MOST_TOKENS])
@pytest.mark.parametrize(("nucleus", "amount"), CASES[1::3])
def test_whole_vocabularies(tokens, nucleus, amount):
    assert_like_a_sort(tokens, nucleus, amount)
