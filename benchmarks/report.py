"""Turns the kernel benchmark's times into the docs' table and plot."""

from pathlib import Path

RESULTS = Path(__file__).parent / "results" / "h100.json"
