"""Importing what needs one of the project's extras."""

import importlib
from types import ModuleType


def import_extra(name: str, extra: str) -> ModuleType:
    """Imports a module. If another project's package is missing, says what installs it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if (error.name or "viva_jax").startswith("viva_jax"):
            raise
        raise ModuleNotFoundError(
            f"{name if name != error.name else 'this'} needs {error.name}; in a clone of "
            f'viva-jax, run pip install ".[{extra}]"',
            name=error.name,
        ) from error
