import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from tests.calibration.inputs import values
from tests.models.calibration import two_hosts
from tests.models.calibration.square import (
    CONFIG,
    GPTQ,
    UP,
    WINDOWS,
    assert_same,
    divergence,
    original,
)
from tests.models.families import logits_of, tiny
from tests.ops.test_devices import free_address, outputs, start
from viva_jax.models.calibration import api
from viva_jax.models.calibration.distillation import step as step_module
from viva_jax.models.calibration.distillation import text as text_module
from viva_jax.models.calibration.distillation import training
from viva_jax.models.calibration.distillation.settings import Settings
from viva_jax.models.calibration.distillation.stacks import repeats
from viva_jax.models.calibration.distillation.text import continued_windows
from viva_jax.models.calibration.distillation.trainable import (
    Rates,
    dense_weights,
    no_offsets,
    trained_weights,
)
from viva_jax.models.calibration.mesh import read_mesh
from viva_jax.models.calibration.resume import Journal
from viva_jax.weights.compress import abstract_weight
from viva_jax.weights.parts import pack, unpack

RULES = {
    "*up_proj": vj.Recipe("int2", 32, False, method="nearest"),
    "*down_proj": vj.Recipe(sparsity="2:4", method="nearest"),
}
DOWN = UP.replace("up", "down")
OPTIONS = {"tokens": 100 * 4 * 32, "batch_size": 4, "rate": 40}


@functools.cache
def student():
    return vj.nn.compress(original(), RULES)


def test_both_modes_lower_the_divergence_and_only_one_moves_codes():
    text = np.random.default_rng(1).integers(0, 64, (404, 32))
    run = functools.partial(vj.models.distill, student(), original(), text, **OPTIONS, sample=False)
    curves = []
    scales, whole = (run(train=train, report=curves.append) for train in ("scales", None))
    assert divergence(whole) < 0.9 * divergence(scales) < 0.85 * divergence(student())
    old, kept, moved = (unpack(model.tensors()[UP]) for model in (student(), scales, whole))
    assert (kept.codes == old.codes).all() and (kept.scales != old.scales).any()
    assert (moved.codes != old.codes).any() and (moved.zeros == old.zeros).all()
    np.testing.assert_array_equal(*(unpack(m.tensors()[DOWN]).mask for m in (whole, student())))
    assert jax.tree.structure(whole) == jax.tree.structure(student())
    assert [(curve.train, len(curve.losses)) for curve in curves] == [("scales", 100), ("all", 100)]
    line, ends = curves[1].plot().axes[0].lines
    np.testing.assert_array_equal(line.get_ydata(), curves[1].losses)
    assert list(ends.get_xdata()) == [0, OPTIONS["tokens"]]


def test_an_interrupted_run_goes_on_to_the_same_bytes(tmp_path, monkeypatch):
    def stop_at(step):
        def progress(description, done, total):
            if (description, done) == ("Distilling", step):
                raise KeyboardInterrupt

        return progress

    monkeypatch.setattr(training, "SECONDS_BETWEEN_SAVES", 0)
    options, curves = OPTIONS | {"tokens": 8 * 4 * 32, "rate": 1}, []
    options["report"] = curves.append
    run = functools.partial(vj.models.calibrate, original(), RULES, WINDOWS, distill=options)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path, progress=stop_at(3))
    assert_same(run(checkpoint=tmp_path, progress=stop_at(2)), run())
    np.testing.assert_array_equal(curves[0].losses, curves[1].losses)
    assert curves[0].after < curves[0].before and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("recipe", "tokens", "expected"),
    [
        ("int4", None, (256, 1, "scales")),  # too short for any code to change
        ("2:4", None, (256, 1, "all")),
        ("int4", 2**23, (512, 32, "all")),
    ],
)
def test_the_default_schedule(recipe, tokens, expected):
    weights, cpu = {"w": abstract_weight((64, 64), recipe, "float32")}, jax.devices("cpu")[0]
    mesh = jax.sharding.Mesh([cpu], "all")
    assert Settings(tokens).schedule(weights, 512, mesh)[:3] == expected
    huge = {"w": abstract_weight((2**20, 2**20), recipe, "float32")}
    assert Settings(tokens).schedule(huge, 512, mesh).train == "scales"


def test_training_that_gains_nothing_is_dropped():
    options = OPTIONS | {"tokens": 256, "rate": 1e5, "sample": False}
    with pytest.warns(UserWarning, match="the training was dropped"):
        assert_same(vj.models.distill(student(), original(), WINDOWS, **options), student())


def test_models_that_do_not_belong_together_are_refused():
    with pytest.raises(ValueError, match="no block of model is compressed"):
        vj.models.distill(original(), student(), WINDOWS)
    other = vj.models.Decoder(dataclasses.replace(CONFIG, rope_theta=5.0), original().tensors())
    with pytest.raises(ValueError, match=r"rope_theta=.*original has 5"):
        vj.models.distill(student(), other, WINDOWS)


@pytest.mark.parametrize("recipe", ["nvfp4", vj.Recipe("int3", 24, False, "2:4")])
def test_what_is_trained_is_what_is_stored(recipe):
    @jax.jit
    def three_ways(dense):
        parts = unpack(vj.compress(dense, recipe))
        order = jnp.broadcast_to(jnp.arange(64)[::-1], (2, 64))
        w = {"w": pack(dataclasses.replace(parts, permutation=order, input_scales=order + 1.0))}
        zeros, rates = no_offsets(w, codes=True), Rates(1.0, 0.1)
        offsets = jax.tree.map(lambda a: jax.random.normal(jax.random.key(0), a.shape), zeros)
        untrained, trained = (dense_weights(CONFIG, w, one, rates) for one in (zeros, offsets))
        return w, untrained, trained_weights(CONFIG, w, offsets, rates), trained

    dense = np.random.default_rng(0).normal(size=(2, 64, 16)).astype(jnp.bfloat16)
    old, untrained, new, trained = (one["w"] for one in three_ways(dense))
    np.testing.assert_allclose(untrained, values(old), rtol=1e-6)
    np.testing.assert_allclose(trained, values(new), rtol=1e-6)
    assert np.mean(unpack(new).codes != unpack(old).codes) > 0.2


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3_text"])
def test_the_loss_is_the_decoders_own_divergence_in_other_families(shared_data, family):
    model, curves = tiny(shared_data, family).model, []
    small = vj.nn.compress(model, {"*down_proj": vj.Recipe("int2", 32)})
    ids = np.random.default_rng(0).integers(0, model.config.vocab_size, (1, 24)).repeat(2, 0)
    options = {"tokens": 24 * 30, "sample": False, "rate": 20, "report": curves.append}
    trained = vj.models.distill(small, model, ids, **options)
    p, *others = (jax.nn.log_softmax(logits_of(one, ids[:1])) for one in (model, small, trained))
    before, after = ((np.exp(p) * (p - q)).sum(-1).mean() for q in others)
    np.testing.assert_allclose([curves[0].before, curves[0].after], [before, after], rtol=0.1)
    assert after < 0.9 * before


@pytest.mark.parametrize(
    ("kinds", "runs"),
    [("aaaa", [(4, 1)]), ("aabaabaa", [(2, 3), (2, 1)]), ("abbc", [(1, 1), (2, 1), (1, 1)])],
)
def test_blocks_that_repeat_share_a_scan(kinds, runs):
    assert [(len(run), len(run[0])) for run in repeats(kinds)] == runs


@pytest.mark.parametrize(("count", "length"), [(3, 300), (2, 1)])
def test_continued_windows_start_with_given_text_and_go_on_with_new(count, length):
    given = np.arange(2 * length, dtype=np.int32).reshape(2, length) % 64
    alone = read_mesh(None, ()), Journal(None), lambda *_: None
    new = continued_windows(original(), given, count, *alone)
    assert new.shape == (count, length)
    counts_up = np.diff(new[0]) % 64 == 1
    assert counts_up[:7].all() and (length == 1 or counts_up[8:256].mean() < 0.5)


def test_later_text_is_steered_away_from_tokens_that_the_given_one_lacks():
    given = np.random.default_rng(0).integers(0, 32, (64, 32))
    alone = read_mesh(None, ()), Journal(None), lambda *_: None
    with mock.patch.multiple(text_module, CPU_PASSAGES=64, MOST_PASSAGES=64):
        first, second = np.split(continued_windows(original(), given, 128, *alone)[:, 8:], 2)
    assert np.mean(second >= 32) < 0.4 * np.mean(first >= 32)
    assert len(np.unique(second)) > 32


@pytest.mark.parametrize(
    ("recipe", "options", "count"),
    [
        (GPTQ, {}, 4 * 8),
        (GPTQ, {"tokens": 5 * 32}, 8 + 5),
        (GPTQ, {"sample": False}, 8),
        (RULES, {}, 8),  # which reads no text
    ],
)
def test_calibration_before_training_gets_sampled_text_too(monkeypatch, recipe, options, count):
    monkeypatch.setattr(api, "calibrate_tensors", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        vj.models.calibrate(original(), recipe, WINDOWS[:8], distill=options)
    rows = api.calibrate_tensors.call_args.args[3].tolist()
    assert len(set(map(tuple, rows))) == count and all(w in rows for w in WINDOWS[:8].tolist())


def test_the_streams_change_the_training_but_not_what_is_reported(monkeypatch):
    options, curves = OPTIONS | {"tokens": 2 * 4 * 32, "rate": 1, "sample": False}, []
    for weight in (step_module.STREAM_WEIGHT, 0):
        monkeypatch.setattr(step_module, "STREAM_WEIGHT", weight)
        step_module.step.clear_cache()
        vj.models.distill(student(), original(), WINDOWS, **options, report=curves.append)
    step_module.step.clear_cache()
    assert curves[0].losses[0] == curves[1].losses[0] and curves[0].after != curves[1].after


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the two hosts compute on CPUs")
def test_two_hosts_give_the_result_of_one(tmp_path):
    address = free_address()
    hosts = [start(2, "-m", two_hosts.MODULE, address, i, tmp_path / f"{i}.npz") for i in "01"]
    outputs(*hosts)
    first, second = (np.load(tmp_path / f"{i}.npz") for i in "01")
    for name, expected in two_hosts.results(None).items():
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)
        error = np.linalg.norm(first[name] - expected) / np.linalg.norm(expected)
        assert error < 0.02, name
