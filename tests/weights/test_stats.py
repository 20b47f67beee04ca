import math

import numpy as np
import pytest

import viva_jax as vj

DENSE = np.tile(np.float32([1, -2, 3, -4])[:, None], (16, 16))


@pytest.mark.parametrize("scale", [1, 1e30, 1e-30])
def test_figures_by_hand(scale):
    dense = DENSE * np.float32(scale)
    stats = vj.compression_stats(dense, vj.prune(dense))
    assert (stats.original_bytes, stats.compressed_bytes) == (4096, 2048 + 128)
    assert (stats.ratio, stats.bits_per_weight, stats.pruned) == (4096 / 2176, 17, 512)
    magnitudes = stats.mean_kept_magnitude, stats.mean_pruned_magnitude
    measured = np.array([stats.mean_error, stats.max_error, *magnitudes])
    np.testing.assert_allclose(measured / scale, [0.75, 2, 3.5, 1.5], rtol=1e-5)
    assert stats.snr_db == pytest.approx(10 * math.log10(30 / 5), rel=1e-5)


def test_a_tree_adds_up_and_displays():
    stats = vj.compression_stats([DENSE, DENSE, 7], [vj.prune(DENSE), DENSE, 7])
    assert (stats.compressed_bytes, stats.pruned, stats.mean_error) == (2176 + 4096, 512, 0.375)
    assert "6,272" in str(stats) and "<td>6,272</td>" in stats._repr_html_()


def test_nothing_lost_is_an_infinite_ratio_of_signal_to_noise():
    stats = vj.compression_stats(0 * DENSE, vj.prune(0 * DENSE))
    assert (stats.snr_db, stats.max_error, stats.pruned) == (math.inf, 0, 512)


def test_bad_input_is_named():
    w = vj.prune(DENSE)
    with pytest.raises(ValueError, match=r"original has shape \(16, 64\)"):
        vj.compression_stats(DENSE.T, w)
    with pytest.raises(TypeError, match="dense original first"):
        vj.compression_stats(w, DENSE)
    with pytest.raises(ValueError, match="structure"):
        vj.compression_stats([DENSE], w)
