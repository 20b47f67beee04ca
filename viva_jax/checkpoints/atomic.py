"""Writing files so that a crash or a full disk leaves the earlier ones whole."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

Writer = Callable[[BinaryIO], object]


def write_files(writers: Mapping[Path, Writer]) -> None:
    """Writes every file beside its place, and only then renames them all, in order."""
    staged: dict[Path, Path] = {}
    try:
        for target, write in writers.items():
            _require_replaceable(target)
            staged[target] = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                _write(staged[target], write, target)
            except OSError as error:
                if error.errno is None:
                    raise
                message = f"cannot write {target}, so nothing was replaced: {error.strerror}"
                raise OSError(error.errno, message) from error
        for target, temporary in staged.items():
            os.replace(temporary, target)
    finally:
        for temporary in staged.values():
            with contextlib.suppress(OSError):
                temporary.unlink()
    for folder in {target.parent for target in staged}:
        _sync_folder(folder)


def _require_replaceable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file, such as weights.safetensors")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")


def _write(temporary: Path, write: Writer, target: Path) -> None:
    with open(temporary, "xb") as stream:
        if target.exists():
            with contextlib.suppress(OSError):  # not every file system has modes
                shutil.copymode(target, temporary)
        write(stream)
        stream.flush()
        os.fsync(stream.fileno())


def _sync_folder(folder: Path) -> None:
    """Makes the renames survive a loss of power, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
