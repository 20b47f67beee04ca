"""The order in which a GPU runs the loop under `jit`, read from a program compiled without one."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys

import jax
import pytest

from viva_jax.kernels.device import OLDEST_JAX

# XLA builds its command buffers only for a driver and a toolkit that it knows to be recent.
COMPILE = """
import jax, viva_jax as vj
from tests.kernels import offline
versions = 'gpu_device_info { driver_version: "13.0.0" compile_time_toolkit_version: "13.0.0"'
target = offline._target
offline._target = lambda gpu: (
    target(gpu).replace("gpu_device_info {", versions) + " runtime_version { major: 13 }"
)

def product(b):
    a = jax.device_put(jax.lax.empty((8192, 1024), b.dtype), jax.memory.Space.Host)
    return vj.stream_gemm(a, b, chunk_shape=(1024, None), memory_budget=2**30)

with offline.pretending(offline.GPUS["H100"]) as compile_function:
    compile_function(product, jax.ShapeDtypeStruct((1024, 1024), "float32"))
"""
HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))


@pytest.mark.skipif(
    not (HAS_PLUGIN and shutil.which("ptxas") and jax.__version_info__ >= OLDEST_JAX),
    reason="needs a recent JAX with its CUDA plugin, and ptxas",
)
def test_both_copies_run_on_streams_of_their_own_during_the_matmul(pytestconfig, tmp_path):
    flags = f"--xla_dump_to={tmp_path} --xla_gpu_enable_triton_gemm=false"
    done = subprocess.run(
        [sys.executable, "-c", COMPILE],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (dump,) = tmp_path.glob("*jit_product.thunk_sequence_after_thunk_passes.txt")
    step = dump.read_text().split("body:", 1)[1].split("kAsyncDone")[0]
    copy = ["kAsyncStart", "kDynamicSliceFusion"]  # a kernel's copy would keep the matmul waiting
    kinds = re.findall(rf"\d: (kCommandBuffer|kCublasLtMatmul|{'|'.join(copy)})", step)
    assert kinds == [*copy, *copy, "kCublasLtMatmul"]
    assert len(set(re.findall(r"stream=(\S+)", step))) == 2
