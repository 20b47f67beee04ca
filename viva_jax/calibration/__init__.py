"""Compressing a weight with knowledge of its inputs."""

from viva_jax.calibration.methods import compress
from viva_jax.calibration.statistics import Statistics, gather

__all__ = ["Statistics", "compress", "gather"]
