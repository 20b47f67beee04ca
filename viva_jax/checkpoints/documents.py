"""Text and JSON from files that anyone may have written."""

import json
import os
import reprlib
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 100_000_000  # as in the safetensors library
MAX_JSON_DEPTH = 256

_REQUIRED: Any = object()
_KIND_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
_brief.maxlist = _brief.maxtuple = 8
_brief.maxlevel = 2
brief = _brief.repr


def read_text(path: str | os.PathLike[str]) -> str:
    """Reads UTF-8, or UTF-16 with a byte-order mark. The mark goes, and lines end in "\\n"."""
    return _decode(Path(path).read_bytes(), str(path))


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    require_json_size(os.path.getsize(path), str(path))
    return parse_json(read_text(path), str(path))


def parse_json(text: str | bytes, where: str) -> dict[str, Any]:
    """Parses one JSON object, or raises a `ValueError` that begins with `where`."""
    text = _decode(text, where) if isinstance(text, bytes) else text
    too_deep = f"{where} nests deeper than the limit of {MAX_JSON_DEPTH} levels"
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{where} must be a JSON object, not {brief(document)}")
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for some in children for child in some if isinstance(child, dict | list)]
        if not level:
            return document
    raise ValueError(too_deep)


def require_json_size(size: int, where: str) -> None:
    if size > MAX_JSON_BYTES:
        raise ValueError(f"{where} takes {size:,} bytes, over the limit of {MAX_JSON_BYTES:,}")


class Fields:
    """A JSON object whose fields are checked as they are read. A null is an absent field.

    Attributes:
        values: The object.
        where: Its file and its place in it, for messages.
    """

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{where} must be an object, not {brief(values)}")
        self.values: dict[str, Any] = values
        self.where = where

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.values.get(key)
        if value is None:
            if default is _REQUIRED:
                raise ValueError(f"{self.where} has no {key!r}")
            return default
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise self.refuse(key, f"it must be {_KIND_NAMES[kind]}")
        return value

    def choice(self, key: str, choices: tuple[Any, ...], default: Any = _REQUIRED) -> Any:
        """One of `choices`, which are all of one type. Strings match in any case."""
        value = self.get(key, type(choices[0]), default)
        if self.values.get(key) is None:
            return value
        for choice in choices:
            if str(choice).lower() == str(value).lower():
                return choice
        raise self.refuse(key, f"supported: {', '.join(map(str, choices))}")

    def list(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        values = self.get(key, list, default)
        if values is not default and any(type(value) is not kind for value in values):
            raise self.refuse(key, f"each item must be {_KIND_NAMES[kind]}")
        return values

    def child(self, key: str) -> "Fields":
        """A nested object; empty if it is absent."""
        joint = " " if self.where.endswith(".json") else "."
        return Fields(self.get(key, dict, {}), f"{self.where}{joint}{key}")

    def refuse(self, key: str, why: str) -> ValueError:
        return ValueError(f"{self.where} has {key}={brief(self.values.get(key))}; {why}")


def _decode(data: bytes, where: str) -> str:
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{where} is not UTF-8 text: {error.reason} at {error.start}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {brief(key)} appears twice")
        values[key] = value
    return values
