"""A compact Llama and Qwen2 decoder: loading, generation and evaluation."""

import importlib
from typing import Any

# Each name's module is imported on first use, so that reading a config does not load Flax.
_MODULES = {
    "Config": "config",
}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
