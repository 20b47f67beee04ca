"""Keeping the finished steps of a long job on disk, so that it can go on after an interruption."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from viva_jax.checkpoints.saving import as_path, load, save

# Raise this when a change to the methods makes the steps of an earlier run unfit to go on from.
VERSION = 1
SUFFIX = ".safetensors"


class Journal:
    """The saved steps of one job, in a folder named after everything that decides its result.

    Another job in the same parent folder therefore starts afresh, and disturbs nothing.
    With no parent folder, nothing is kept.
    """

    def __init__(self, parent: str | os.PathLike[str] | None, job: str, *inputs: Any):
        self.folder: Path | None = None
        if parent is not None:
            self.folder = as_path(parent) / f"{job}-{_digest((VERSION, inputs))}"
            self.folder.mkdir(parents=True, exist_ok=True)

    def has(self, name: str) -> bool:
        return self.folder is not None and self._file(name).is_file()

    def read(self, name: str, like: Any = None) -> Any:
        try:
            return load(self._file(name), like=like)
        except ValueError as error:
            raise ValueError(f"{error}; delete {self.folder} to start afresh") from None

    def write(self, name: str, tree: Any) -> None:
        if self.folder is not None:
            save(self._file(name), tree)

    def clear(self) -> None:
        """Removes what the job wrote, once its result is at hand."""
        if self.folder is not None:
            for file in self.folder.iterdir():
                if SUFFIX in file.name:  # also the temporary file of a write that was killed
                    file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self.folder.rmdir()

    def _file(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / (name + SUFFIX)


def _digest(tree: Any) -> str:
    leaves, structure = jax.tree.flatten(tree)
    digest = hashlib.sha256(str(structure).encode())
    for leaf in leaves:
        if isinstance(leaf, jax.Array | np.ndarray):
            digest.update(f"{leaf.dtype}{leaf.shape}".encode())
            # np.asarray would leave a host copy attached to a device's array.
            digest.update(np.array(leaf.copy(), order="C").reshape(-1).view(np.uint8).data)
        else:
            digest.update(repr(leaf).encode())
    return digest.hexdigest()[:16]
