"""The unstable corner: PTX instructions as Python functions, and the bridge to Pallas."""
