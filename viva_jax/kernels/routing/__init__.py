"""The GPU's kernels that send a few tokens to their experts."""
