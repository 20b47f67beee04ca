"""Rows of strings as a table for a terminal or a notebook. The first row holds the headings."""

import html
from collections.abc import Sequence


def text_table(rows: Sequence[Sequence[str]], sides: str, notes: Sequence[str] = ()) -> str:
    """`sides` has "<" or ">" for each column, to align it left or right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{c:{side}{w}}" for c, side, w in zip(row, sides, widths, strict=True))
        for row in rows
    )
    return "\n".join([*map(str.rstrip, lines), *notes])


def html_table(rows: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> str:
    """The same table, with each note as a paragraph below it."""

    def tagged(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    body = "".join(f"<tr>{tagged('td' if i else 'th', row)}</tr>" for i, row in enumerate(rows))
    return f"<table>{body}</table>{tagged('p', notes)}"
