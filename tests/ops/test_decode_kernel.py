"""The GPU's decode kernel: in the simulator, and on a GPU if there is one."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from tests.kernels.decode_cases import CASES
from tests.kernels.offline import GPUS
from tests.ops.test_attention import in_pieces, normal, reference
from viva_jax.kernels.attention.problem import DecodeProblem, choose_config
from viva_jax.kernels.device import Gpu, default_gpu
from viva_jax.ops import trials
from viva_jax.ops.attention import pallas

HEADS = [normal(2, 1, n, 32, seed=i).astype(np.float16) for i, n in enumerate([4, 2, 2])]


def assert_matches_xla(plan):
    """Within the rounding of the weights and the result. A code may lie one step off."""
    found, expected = pallas._outcomes(pallas.trial_operands(plan.problem), plan)
    y, answer = (np.float32(outcome["result"]) for outcome in (found, expected))
    eps = float(jnp.finfo("bfloat16" if plan.problem.cache_format else plan.problem.dtype).eps)
    assert (abs(y - answer) <= 2 * eps * abs(answer).max((2, 3), keepdims=True)).all()
    assert pallas.failure(plan) is None


@pytest.mark.parametrize("name", CASES)
def test_in_the_simulator_it_matches_xla(simulated, name):
    assert_matches_xla(pallas.Plan(*CASES[name], GPUS["H100"]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu_it_matches_xla(name):
    (problem, config), gpu = CASES[name], default_gpu()
    if not problem.runs_on(gpu) or (config.cluster > 1 and not gpu.hopper):
        pytest.skip(f"the {gpu.name} cannot run this case")
    assert_matches_xla(pallas.Plan(problem, config, gpu))


def test_steps_of_a_ragged_batch_give_the_reference_and_read_no_stale_slot(simulated):
    mask, angles = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 0, 1]], bool), normal(2, 6, 5)
    options = {"token_mask": mask, "rope": (np.cos(angles), np.sin(angles)), "norm_eps": 0.1}
    options |= {"q_norm": normal(4, 32), "k_norm": normal(32), "sinks": normal(4)}
    options |= {"scale": 0.3, "window": 3, "soft_cap": 2.0}
    qkv = [normal(2, 6, n, 32, seed=i).astype(np.float16) for i, n in enumerate([4, 2, 2])]
    stale = np.full((2, 2, 40, 32), np.nan, np.float16)
    padded = [np.where(mask[..., None, None], x, np.nan) for x in qkv]
    y, after = in_pieces(
        vj.KVCache(stale, stale, np.int32([9, 9])), [0, 2, 3, 4, 5, 6], options, padded
    )
    np.testing.assert_allclose(y, reference(*qkv, **options), atol=4e-3)
    np.testing.assert_array_equal(after.lengths, [6, 2])
    assert simulated == ["viva_jax_decode"]


def test_a_full_row_gives_nan_and_spares_the_next(simulated):
    ones = np.ones((2, 2, 16, 32), np.float16)
    y, after = jax.jit(vj.attention)(*HEADS, vj.KVCache(ones, ones, np.int32([16, 15])))
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all() and simulated
    np.testing.assert_array_equal((after.values != 1).any(3).sum(2), [[0, 0], [1, 1]])


@pytest.mark.parametrize("factor", [1, 1.05])
def test_it_is_checked_first_and_dropped_if_it_errs(simulated, monkeypatch, recwarn, factor):
    def launch_decode(problem, *rest):
        batches.append(problem.batch)
        y, slots = right(problem, *rest)
        return y * factor, slots

    batches, right = [], pallas.launch_decode
    monkeypatch.setattr(pallas, "launch_decode", launch_decode)
    monkeypatch.setattr(trials, "can_run", lambda: True)
    monkeypatch.setattr(Gpu, "is_proven", False)
    y, _ = vj.attention(*HEADS, vj.KVCache.empty(2, 20, 2, 32, "float16"))
    np.testing.assert_array_equal(y, HEADS[2].repeat(2, 2))
    assert batches == ([3, 2] if factor == 1 else [3])
    assert ["result is off by 5" in str(w.message) for w in recwarn] == [True] * (factor != 1)


def test_xla_takes_what_the_kernel_does_not(simulated):
    def runs(heads, dtype, length=1):
        simulated.clear()
        empty = vj.KVCache.empty(2, 20, 2, heads[0].shape[-1], dtype)
        jax.eval_shape(
            functools.partial(vj.attention), *(x.repeat(length, 1) for x in heads), empty
        )
        return bool(simulated)

    assert runs(HEADS, "float16")
    assert not runs(HEADS, "float16", length=2) and not runs(HEADS, "float32")
    assert not runs([x[..., :24] for x in HEADS], "float16")
    assert not runs(list(map(np.float32, HEADS)), "float32")


def test_the_context_is_split_until_the_gpu_is_full():
    def warps(gpu, **sizes):
        problem = dataclasses.replace(DecodeProblem(1, 32, 8, 128, 8192, "bfloat16", 1.0), **sizes)
        config = choose_config(problem, GPUS[gpu])
        return problem.teams * config.splits * config.warps, config.cluster, config.parts

    assert warps("H100") == (512, 8, 1)
    assert warps("H100", window=512) == (256, 4, 1)
    assert warps("H100", batch=32) == (1024, 1, 1)
    assert warps("H100", heads=4, kv_heads=1) == (512, 8, 8)
    assert warps("RTX 4090") == (1024, 1, 16)
