"""Importing what needs one of the project's extras."""

import importlib
import json
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit


def import_extra(name: str, extra: str) -> ModuleType:
    """Imports a module. If another project's package is missing or broken, says what to install."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if (error.name or "viva_jax").startswith("viva_jax"):
            raise
        if not isinstance(error, ModuleNotFoundError):
            raise ImportError(
                f"the packages that {name} needs do not work together ({error}); "
                f"for versions that do, {install_hint(extra)}",
                name=error.name,
            ) from error
        raise ModuleNotFoundError(
            f"{name if name != error.name else 'this'} needs {error.name}; {install_hint(extra)}",
            name=error.name,
        ) from error


def install_hint(extra: str) -> str:
    """How to add an extra. No index has this project, so its name alone would not do."""
    if url := _installed_from():
        return f'run pip install "viva-jax[{extra}] @ {url}"'
    return f'in a clone of viva-jax, run pip install ".[{extra}]"'


def _installed_from() -> str | None:
    """The git commit or the archive that the installer recorded, if it can be used again."""
    from importlib import metadata  # slow to import, and needed only for an error

    try:
        origin = json.loads(metadata.distribution("viva-jax").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    url = urlsplit(origin.get("url", ""))
    if url.scheme == "file" and not Path(unquote(url.path)).exists():
        return None
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return origin["url"] if "archive_info" in origin else None
