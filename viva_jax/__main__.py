"""`python -m viva_jax` is the `viva-jax` command."""

import sys

from viva_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
