"""Compiles every kernel variant for each GPU without a GPU, and inspects the machine code.

    python -m tests.kernels.compile_all
    python -m tests.kernels.compile_all --half 0    # and --half 1 compiles the rest

It needs `jax[cuda13-local]`, and ptxas and nvdisasm on the PATH.
"""

import argparse
import concurrent.futures
import functools
import os
import random
import re
import subprocess
import sys
import tempfile

import jax

from tests.kernels.decode_cases import CASES
from tests.kernels.hazards import hazards
from tests.kernels.offline import GPUS, pretending
from tests.kernels.tall_cases import TALL_CASES
from viva_jax.kernels.checks.trial import Trial
from viva_jax.kernels.checks.variants import variants
from viva_jax.kernels.gemm.launch import launch_gemm
from viva_jax.kernels.tuning.select import choose
from viva_jax.ops import routing, selection
from viva_jax.ops.attention import pallas

# What the cost model picks for these is compiled too: full-sized tiles, and the smallest shapes.
CHOSEN = [
    *(Trial("int4", tokens, 4096, 14336) for tokens in (1, 64, 4608)),
    *(Trial(name, tokens, 4096, 14336) for name in ("int3", "int2") for tokens in (1, 4608)),
    *(Trial(recipe, 1024, 4096, 4096) for recipe in ("int4+2:4", "2:4", "w8a8+2:4", "nf4")),
    Trial("bfloat16", 1024, 4096, 4096, weights=2, activation="silu"),
    *(Trial(recipe, 8192, 2048, 1536, experts=8) for recipe in ("bfloat16", "2:4", "int4")),
    Trial("nf4", 1024, 4096, 14336, weights=2, activation="silu"),  # few registers are spare
    Trial("int4", 1, 1, 1),
    Trial("2:4", 300, 6, 1),
]
MARK = "@@ "


def cases(gpu, half):
    """Either half has variants of each of the GPU's kernels."""
    chosen = [(repr(trial), trial, choose(trial.problem, gpu)) for trial in CHOSEN]
    tall = [(name, *case) for name, case in TALL_CASES.items() if gpu.hopper]
    every = [*variants(gpu), *chosen, *tall]
    if half is None:
        return every
    random.Random(0).shuffle(every)
    return sorted(every, key=lambda case: case[2].name)[half::2]


def launches(gpu, half):
    """Names, functions, and the shapes of their arguments."""
    for name, trial, config in cases(gpu, half):
        yield name, functools.partial(launch_gemm, trial.problem, config, gpu), trial.shapes
    for name, (problem, config) in list(CASES.items())[half or 0 :: 1 if half is None else 2]:
        if problem.runs_on(gpu):
            plan = pallas.Plan(problem, config if gpu.hopper else config._replace(cluster=1), gpu)
            step = functools.partial(pallas.step, plan=plan)
            yield f"decode attention, {name}", step, pallas.trial_operands(problem)
    few = routing.RoutingProblem(5, 2048, "bfloat16", 128, 8, bool(half))
    lone = few._replace(tokens=1, scoring=True, norm_dtype="float32" if half else None)
    for problem in (few, lone)[: 1 + gpu.hopper]:
        route = functools.partial(routing.on_kernel, plan=routing.Plan(problem, gpu))
        yield f"routing {problem.tokens}", route, routing.trial_operands(problem)
    if gpu.hopper:
        select = functools.partial(selection.on_kernel, plan=selection.Plan(bool(half), gpu))
        shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((2, 128256), ())]
        yield "selection", select, shapes


def compile_kernels(gpu, half):
    with pretending(gpu) as compile_function:
        for name, function, shapes in launches(gpu, half):
            print(f"\n{MARK}{name}", flush=True)
            assert "mosaic_gpu" in compile_function(function, shapes).as_text()


def machine_code(ptx):
    with tempfile.NamedTemporaryFile() as cubin:
        assemble = ["ptxas", "-arch=sm_90a", "-o", cubin.name, "-"]
        subprocess.run(assemble, input=ptx, text=True, check=True, capture_output=True)
        return subprocess.check_output(["nvdisasm", "-c", cubin.name], text=True)


def complaints(log):
    """What is wrong with one variant, given its PTX and the report of ptxas."""
    yield from re.findall(r".*(?:Performance Loss|'setmaxnreg' ignored).*", log)
    for ptx in re.findall(r"^\.version.*?(?=^// Generated|^ptxas |\Z)", log, re.S | re.M):
        if "wgmma" in ptx:
            yield from (f"races with an MMA: {line}" for line in hazards(machine_code(ptx)))


def check(gpu_name):
    """Compiles for one GPU, in a process of its own because JAX can pretend only once."""
    dumps = {"MOSAIC_GPU_DUMP_PTXAS": "1", "MOSAIC_GPU_DUMP_PTX": "1", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_all", "--gpu", gpu_name, *sys.argv[1:]],
        env=os.environ | dumps,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    logs = dict(part.split("\n", 1) for part in done.stdout.split(f"\n{MARK}")[1:])
    if done.returncode or not logs or not all(".version" in log for log in logs.values()):
        print(f"{gpu_name}: failed at {list(logs)[-1:]}\n{done.stdout[-3000:]}")
        return False
    found = [f"  {name}: {text}" for name, log in logs.items() for text in complaints(log)]
    print(f"{gpu_name}: {len(logs)} kernels compiled", *found, sep="\n", flush=True)
    return not found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--half", type=int, choices=(0, 1))
    parser.add_argument("--gpu", choices=GPUS, help="only compile, and for this GPU alone")
    args = parser.parse_args()
    if args.gpu:
        compile_kernels(GPUS[args.gpu], args.half)
    else:
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            sys.exit(not all(list(pool.map(check, reversed(GPUS)))))
