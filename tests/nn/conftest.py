from tests.nn.stock import full_precision  # noqa: F401
