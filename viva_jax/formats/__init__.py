"""Number formats: what codes mean, and how scales are chosen."""
