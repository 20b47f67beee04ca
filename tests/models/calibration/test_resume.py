import functools
import os

import pytest

import viva_jax as vj
from tests.models.calibration.square import (
    BEST,
    GPTQ,
    UNSEEN,
    WINDOWS,
    assert_same,
    calibrated,
    original,
)


class Interrupt(Exception):
    pass


def stop_at(*where):
    def progress(description, done, total):
        if (description, done) == where:
            raise Interrupt

    return progress


def test_an_interrupted_run_goes_on_to_the_same_bytes(tmp_path):
    run = functools.partial(vj.models.calibrate, original(), BEST, checkpoint=tmp_path)
    with pytest.raises(Interrupt):
        run(WINDOWS, progress=stop_at("Calibrating", 1))
    with pytest.raises(Interrupt):  # other windows are another job
        run(UNSEEN, progress=stop_at("Calibrating", 0))
    assert_same(run(WINDOWS, progress=stop_at("Calibrating", 0)), calibrated(BEST))
    assert not list(tmp_path.glob("*/*"))


def test_a_job_that_ends_leaves_the_steps_of_others_and_the_users_files(tmp_path):
    run = functools.partial(vj.models.calibrate, original(), GPTQ, WINDOWS, checkpoint=tmp_path)
    with pytest.raises(Interrupt):
        run(distill=4, progress=stop_at("Calibrating", 1))
    others = set(tmp_path.glob("*/*.safetensors"))

    def twin_ends_meanwhile(description, done, total):
        if done == 1:
            assert_same(run(), calibrated(GPTQ))
            raise Interrupt

    with pytest.raises(Interrupt):
        run(progress=twin_ends_meanwhile)
    (folder,) = {file.parent for file in set(tmp_path.glob("*/*.safetensors")) - others}
    (folder / "mine.safetensors").touch()
    (folder / ".streams.safetensors.0123abcd.partial").touch()
    assert_same(run(progress=stop_at("Calibrating", 0)), calibrated(GPTQ))
    assert len(others) == 3  # the sampled text, a block and its streams
    assert set(tmp_path.glob("*/*.safetensors*")) == others | {folder / "mine.safetensors"}


@pytest.mark.parametrize("step", ["block-0", "streams"])
@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 100)])
def test_a_step_that_is_missing_or_damaged_is_done_again(tmp_path, step, damage):
    run = functools.partial(vj.models.calibrate, original(), GPTQ, WINDOWS, checkpoint=tmp_path)
    with pytest.raises(Interrupt):
        run(progress=stop_at("Calibrating", 1))
    damage(*tmp_path.glob(f"*/{step}.safetensors"))
    assert_same(run(), calibrated(GPTQ))
    assert not list(tmp_path.iterdir())


def test_an_unusable_checkpoint_is_refused_before_any_work(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "not" / "mounted")
    with pytest.raises(OSError, match=r"cannot keep a checkpoint in .*link"):
        vj.models.calibrate(original(), GPTQ, checkpoint=tmp_path / "link", progress=pytest.fail)
