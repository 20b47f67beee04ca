"""Which products the kernels take, and at what config. None of this needs a GPU."""

import dataclasses
import random

import jax
import pytest

import viva_jax as vj
from tests.kernels.offline import GPUS
from viva_jax import cache
from viva_jax.kernels import api, device
from viva_jax.kernels.checks.trial import Trial
from viva_jax.kernels.checks.variants import variants
from viva_jax.kernels.gemm.launch import kernel_for
from viva_jax.kernels.gemm.problem import GemmProblem
from viva_jax.kernels.tuning import select
from viva_jax.weights.recipe import as_recipe, encoding_of

H100 = GPUS["H100"]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path))


def judge(monkeypatch, gpu, trial, version=(0, 11, 2), **options):
    shapes = trial.shapes
    monkeypatch.setattr(api, "can_run", lambda: False)
    monkeypatch.setattr(api, "default_gpu", lambda: gpu)
    monkeypatch.setattr(jax, "__version_info__", version)
    return api.judge(shapes, **options)


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_every_supported_product_has_a_config_that_fits(gpu):
    draw = random.Random(0)
    recipes = ["int4", "nf4", "nvfp4+2:4", "int8", "w8a8", "w8a8+2:4", "2:4", None]
    recipes += [vj.Recipe("int4", 192, False, "2:4"), vj.Recipe("nf4", 16)]
    sizes = [1, 6, 64, 80, 576, 4096, 4160, 151936]
    for _ in range(60):
        recipe = draw.choice(recipes)
        problem = GemmProblem(
            draw.choice([1, 7, 17, 33, 129, 5000, 10**6]),
            draw.choice(sizes),
            draw.choice(sizes),
            encoding=recipe and encoding_of(as_recipe(recipe), "bfloat16"),
            zero_points=getattr(recipe, "symmetric", True) is False,
            weights=draw.choice([1, 2]),
            experts=draw.choice([None, None, 1, 8, 1024]),
        )
        if api._unsupported(problem, gpu) is None:
            kernel = kernel_for(problem, select.choose(problem, gpu))
            assert kernel.is_valid and kernel.launch.shared_bytes <= gpu.shared_bytes, problem
            assert kernel.launch.ctas < 2**31, problem


@pytest.mark.parametrize(
    ("gpu", "trial", "words"),
    [
        ("H100", Trial("int4", 8, 128, 16, "float32"), "x is float32"),
        ("H100", Trial(vj.Recipe("int4", 48), 8, 192, 16), "group_size is 48"),
        ("H100", Trial("2:4", 8, 128, 16, weight_dtype="float32"), "holds float32"),
        ("H100", Trial("bfloat16", 8, 128, 21), "`out` is 21"),
        ("H100", Trial("int4", 8, 64, 16, experts=1025), "experts is 1025"),
        ("RTX 4090", Trial("bfloat16", 8, 80, 16), "`in` is 80"),
        ("A100", Trial(vj.Recipe("fp8", input_format="fp8"), 8, 128, 16), "no fp8 tensor cores"),
    ],
)
def test_a_refusal_names_its_cause(monkeypatch, gpu, trial, words):
    verdict = judge(monkeypatch, GPUS[gpu], trial)
    assert not verdict.takes and words in verdict.reason


def test_a_plain_weight_takes_a_kernel_only_where_that_is_faster(monkeypatch):
    many = Trial("bfloat16", 1024, 256, 256)
    assert judge(monkeypatch, H100, many, activation="gelu").takes
    assert judge(monkeypatch, H100, dataclasses.replace(many, experts=4)).takes
    for gpu, trial, activation in (
        (H100, many, None),
        (H100, dataclasses.replace(many, tokens=8), "gelu"),
        (GPUS["A100"], many, "gelu"),
    ):
        verdict = judge(monkeypatch, gpu, trial, activation=activation)
        assert not verdict.takes
        assert judge(monkeypatch, gpu, trial, activation=activation, demanded=True).takes


def test_an_old_jax_beside_a_gpu_warns_once(monkeypatch):
    monkeypatch.setattr(api, "_warned", set())
    with pytest.warns(RuntimeWarning, match="JAX 0.11.2 or newer") as caught:
        verdicts = [judge(monkeypatch, H100, Trial("int4", 8, 64, 16), (0, 10, 2)) for _ in "ab"]
    assert len(caught) == 1 and not any(verdict.takes for verdict in verdicts)


def test_a_saved_config_wins_for_any_epilogue_and_a_damaged_one_is_ignored():
    problem = Trial("int4", 16, 1024, 1024).problem
    default, other = select.ranked(problem, H100)[:2]
    path = select.save(problem, H100, other)
    assert select.choose(dataclasses.replace(problem, activation="relu"), H100) == other
    assert select.choose(problem, GPUS["A100"]) == select.ranked(problem, GPUS["A100"])[0]
    for damage in ("", "[1", '{"tokens": 999}'):
        path.write_text(damage)
        assert select.choose(problem, H100) == default


def test_a_portable_gpu_gets_what_an_rtx_4090_can_run():
    portable = H100.portable()
    assert portable.shared_bytes == device.Gpu.of("", 89, 1).shared_bytes
    for tokens in (1, 64, 4096):
        config = select.choose(Trial("int4", tokens, 4096, 4096).problem, portable)
        assert "mma.sync" in config.name and config.split_k == 1


def test_tiles_are_halved_only_where_half_a_wave_would_be_idle():
    # Tiles of 256 tokens by 128 outputs: 448 are three waves of 132 and 52 more; 896 leave 104.
    for outputs, halved in ((14336, 52), (28672, 0)):
        found = select.ranked(Trial("int4", 1024, 4096, outputs).problem, H100)
        own = [
            t for t in found if (t.tile_m, t.tile_n, t.consumers, t.multicast) == (256, 128, 2, 1)
        ]
        assert {t.halved for t in own} == {halved}


@pytest.mark.parametrize(
    ("recipe", "tile_m"),
    [
        (vj.Recipe("mxfp4", input_format="fp8"), 256),
        (vj.Recipe("int4", sparsity="2:4", input_format="int8"), 256),
        (vj.Recipe("fp8", 128, input_format="fp8", input_group_size=128), None),
        ("int4", None),
    ],
)
def test_only_group_scales_of_the_weight_alone_look_ahead(recipe, tile_m):
    config = select.choose(Trial(recipe, 1024, 4096, 4096).problem, H100)
    assert (config.tile_m if config.lookahead else None) == tile_m


def test_the_variants_have_distinct_names():
    names = [name for name, *_ in variants(H100)]
    assert len(set(names)) == len(names)


def test_every_variant_fits_the_gpu_with_the_least_shared_memory():
    gpu = GPUS["RTX 4090"]
    for name, trial, config in variants(gpu):
        kernel = kernel_for(trial.problem, config)
        assert kernel.is_valid and kernel.launch.shared_bytes <= gpu.shared_bytes, name
