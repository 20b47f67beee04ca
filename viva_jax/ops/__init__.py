"""The products: their checks, references, choice of backend, and rules for transformations."""
