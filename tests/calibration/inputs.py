"""Weights and correlated inputs of one small shape, so that tests share compiled programs."""

import numpy as np

import viva_jax as vj

IN, OUT = 128, 16


def weight(seed=0, shape=(IN, OUT)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / np.float32(10)


def correlated(rows=1024, width=IN, seed=0):
    """Rows with a falling spectrum and a few large inputs. Seeds share the distribution."""
    fixed = np.random.default_rng(99)
    mixing = fixed.standard_normal((width, width)) / (1 + np.arange(width))[:, None] ** 0.7
    sizes = np.where(fixed.random(width) < 0.05, 8, 1)
    x = np.random.default_rng(seed).standard_normal((rows, width)) @ mixing * sizes
    return x.astype(np.float32)


def values(w):
    return np.asarray(vj.decompress(w, np.float32), np.float64)


def error(x, w, compressed):
    return np.linalg.norm(x @ (values(compressed) - w)) / np.linalg.norm(x @ w)


def is_two_of_four(w):
    kept = values(w) != 0
    kept = np.pad(kept, ((0, -len(kept) % 4), (0, 0)))
    return (kept.reshape(-1, 4, kept.shape[1]).sum(1) <= 2).all()
