"""Compressed weights: their type, their layout, and the functions that make them."""
