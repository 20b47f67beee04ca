"""Hopper's tallest tiles against the float32 reference, on the GPU."""

import functools

import jax
import numpy as np
import pytest

from tests.kernels.tall_cases import TALL_CASES
from viva_jax.kernels.checks.trial import reference, worst_error
from viva_jax.kernels.device import default_gpu
from viva_jax.kernels.gemm.launch import launch_gemm

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", TALL_CASES)
def test_tall_tiles_match_the_reference_with_the_same_bits_every_time(name):
    gpu, (trial, config) = default_gpu(), TALL_CASES[name]
    if not gpu.hopper:
        pytest.skip(f"the {gpu.name} has no wgmma")
    operands = jax.jit(trial.operands)(jax.random.PRNGKey(0))
    if trial.experts:  # the rows that are left make tiles without a step
        operands = operands._replace(group_sizes=np.array([290, 0, 70], np.int32))
    kernel = jax.jit(functools.partial(launch_gemm, trial.problem, config, gpu))
    first, *repeats = (kernel(operands) for _ in range(100))
    assert worst_error(first, *reference(trial, operands)) <= 1
    for y in repeats:
        np.testing.assert_array_equal(y, first)
