"""Text to tokens and back, alike for every version of the `tokenizers` package."""

import os
from collections.abc import Iterable
from typing import Any

from viva_jax.checkpoints.documents import read_text
from viva_jax.checkpoints.sources import Source
from viva_jax.extras import import_extra


class Tokenizer:
    """A model's tokenizer; made by `load_tokenizer`."""

    def __init__(self, backend: Any):
        self._backend = backend

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The text's token ids, by default with whatever the model puts first."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Iterable[Any], *, skip_special_tokens: bool = True) -> str:
        """The text of token ids."""
        tokens = [int(token) for token in ids]
        if min(tokens, default=0) < 0:
            raise ValueError(f"token ids cannot be negative, but one is {min(tokens)}")
        return self._backend.decode(tokens, skip_special_tokens=skip_special_tokens)

    def __repr__(self) -> str:
        return f"Tokenizer({self._backend.get_vocab_size():,} tokens)"


def load_tokenizer(source: str | os.PathLike[str], *, revision: str | None = None) -> Tokenizer:
    """Reads the `tokenizer.json` of a folder, or of a model on the Hugging Face hub.

    Raises:
        OSError: If the model or the file is missing.
        ValueError: If the file is not a tokenizer.
    """
    tokenizers = import_extra("tokenizers", "models")
    path = Source(source, revision).require("tokenizer.json")
    text = read_text(path)
    try:
        backend: Any = tokenizers.Tokenizer.from_str(text)
        # A file may ask for padding or truncation, which would silently change a long text.
        if hasattr(backend, "compile"):  # tokenizers 1.0
            backend.padding = backend.truncation = None
            return Tokenizer(backend.compile())
    except Exception as error:  # tokenizers 0.x raises the base class
        raise ValueError(f"{path} is not a tokenizer: {error}") from None
    backend.no_padding()
    backend.no_truncation()
    return Tokenizer(backend)


def require_tokenizer(tokenizer: Any) -> Tokenizer:
    """Returns what is to encode a text, or says where to get one."""
    if isinstance(tokenizer, str) or not hasattr(tokenizer, "encode"):
        raise TypeError(f"a text needs tokenizer=vj.models.load_tokenizer(...), not {tokenizer!r}")
    return tokenizer


class TextStream:
    """Turns tokens into text as they come, holding back a character until all its bytes are in."""

    # Decoders drop a text's leading space, so each piece is decoded after a few earlier tokens.
    CONTEXT = 8

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]):
        self._tokenizer = tokenizer
        self._shown = prompt[-self.CONTEXT :]
        self._waiting: list[int] = []

    def add(self, tokens: list[int], *, last: bool = False) -> str:
        """Returns the text that these tokens complete."""
        self._waiting += tokens
        text = self._tokenizer.decode(self._shown + self._waiting)
        if text.endswith("\N{REPLACEMENT CHARACTER}") and not last:
            return ""
        piece = text[len(self._tokenizer.decode(self._shown)) :]
        if piece:  # it starts and ends on whole characters, and so makes a safe context
            self._shown, self._waiting = self._waiting, []
        return piece
