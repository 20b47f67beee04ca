"""On a GPU that the kernels have never run on, each variant must first pass a check."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from tests.kernels.offline import GPUS
from viva_jax import cache
from viva_jax.kernels import api
from viva_jax.kernels.checks import verification
from viva_jax.kernels.checks.trial import Trial
from viva_jax.kernels.device import default_gpu
from viva_jax.kernels.gemm.launch import kernel_for
from viva_jax.kernels.tuning.select import choose

W = jax.eval_shape(lambda: vj.quantize(jnp.ones((128, 16), jnp.bfloat16), "int4"))


@pytest.fixture(autouse=True)
def nothing_checked(monkeypatch, tmp_path):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(verification, "_outcomes", {})


@pytest.fixture
def pretend(monkeypatch):
    """Makes the default device a GPU whose kernels are off by a factor, and counts their runs."""

    def install(name, factor=1.0):
        def kernel(problem, config, gpu, operands):
            x, weights, *_ = operands
            runs.append(problem)
            if isinstance(factor, Exception):
                raise factor
            return x.astype(jnp.float32) @ vj.decompress(weights[0], jnp.float32) * factor

        runs = []
        monkeypatch.setattr(jax, "__version_info__", max(jax.__version_info__, (0, 11, 2)))
        monkeypatch.setattr(api, "default_gpu", lambda: GPUS[name])
        monkeypatch.setattr("viva_jax.ops.native.on_cpu", lambda: False)
        monkeypatch.setattr(verification, "launch_gemm", kernel)
        return runs

    return install


def test_a_variant_is_checked_once_even_while_tracing_and_later_processes_know(pretend):
    runs = pretend("A100")
    jax.eval_shape(lambda: runs.append(vj.explain((4, 128), W).backend))
    verification._outcomes.clear()
    assert vj.explain((3, 128), W).backend == "pallas" and runs[1:] == ["pallas"]


def test_a_wrong_kernel_leaves_the_product_to_xla_and_says_why(pretend):
    pretend("RTX 4090", factor=1.1)
    said = vj.explain((4, 128), W)
    assert said.backend == "xla" and "failed its check on the RTX 4090" in said.reason
    x, w = jnp.ones((4, 128), jnp.bfloat16), vj.quantize(jnp.ones((128, 16), jnp.bfloat16), "int4")
    np.testing.assert_array_equal(vj.linear(x, w), x @ vj.decompress(w))
    with pytest.raises(ValueError, match="times the tolerance"):
        vj.linear(x, w, backend="pallas")


def test_a_lack_of_memory_is_not_held_against_a_kernel(pretend):
    pretend("A100", RuntimeError("RESOURCE_EXHAUSTED: out of memory"))
    assert vj.explain((4, 128), W).backend == "xla"
    verification._outcomes.clear()
    pretend("A100")
    assert vj.explain((4, 128), W).backend == "pallas"


def test_a_cache_that_cannot_be_written_costs_only_time(pretend, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "file"))
    pretend("A100")
    assert vj.explain((4, 128), W).backend == "pallas"


def test_an_h100_needs_no_check(pretend):
    runs = pretend("H100", factor=2)
    assert vj.explain((4, 128), W).backend == "pallas" and not runs


def test_the_transpose_of_int3_is_left_to_xla(pretend):
    pretend("H100")
    verdict = api.judge(Trial("int3", 4, 128, 128, transposed=True).shapes, transposed=True)
    assert not verdict.takes and "transpose of int3" in verdict.reason


PROBLEMS = [
    Trial("int3", 16, 4096, 14336),
    Trial(vj.Recipe("int2", symmetric=False), 1024, 4096, 4096),
    Trial("int4", 1, 14336, 4096, bias_dtype="bfloat16", activation="gelu"),
    Trial(vj.Recipe("int4", 192, False, "2:4"), 1024, 4160, 14336, "float16"),
    Trial("nvfp4", 70, 576, 200, weights=2, activation="silu"),
    Trial("bfloat16", 4096, 2048, 1536, experts=64),
    Trial("int4", 300, 11008, 4352 + 64, transposed=True),
    Trial(vj.Recipe("int8", 128, input_format="int8", input_group_size=128), 300, 8192, 8192),
    Trial("w8a8", 8, 2**18, 1024),
    Trial(vj.Recipe("int8", 128), 300, 8192, 8192, scale_dtype="float16"),
]


@pytest.mark.parametrize("trial", PROBLEMS)
def test_the_check_is_a_smaller_problem_of_the_same_kind(trial):
    p = trial.problem
    for gpu in GPUS.values():
        config = choose(p, gpu)
        small = verification._trial_for(verification._shrunk(p, config)).problem
        sizes = {name: getattr(p, name) for name in ("tokens", "inputs", "outputs", "experts")}
        assert dataclasses.replace(small, **sizes) == p and small.promotes == p.promotes
        assert kernel_for(small, config).is_valid and small.outputs < (
            4160 if p.transposed else 576
        )


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("trial", PROBLEMS)
def test_the_real_kernels_pass(trial, portable):
    gpu = dataclasses.replace(default_gpu(), name="new GPU")
    gpu = gpu.portable() if portable else gpu
    assert verification.why_untrusted(trial.problem, choose(trial.problem, gpu), gpu) is None
    assert len(verification._outcomes) == 1
