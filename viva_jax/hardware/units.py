"""Sizes, times and rates, as people read them."""

MIB, GIB = 1 << 20, 1 << 30


def format_bytes(nbytes: float) -> str:
    """Such as "1.50 GiB"."""
    for unit, size in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", 1 << 10)):
        if abs(nbytes) >= size:
            return f"{nbytes / size:,.2f} {unit}"
    return f"{nbytes:.0f} bytes"


def format_seconds(seconds: float) -> str:
    """Such as "14.2 us"."""
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:,.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"
