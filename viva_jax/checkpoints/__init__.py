"""Files: our own, those of other tools, and exports for them."""
