import pytest

from tests.ops.cases import StandIn
from viva_jax.ops import gemm, linear


@pytest.fixture(autouse=True)
def exact_references(request):
    if not request.node.name.startswith("test_float32_keeps"):
        request.getfixturevalue("full_precision")


@pytest.fixture
def kernel(monkeypatch):
    def forget_choices():
        linear._apply.clear_cache()
        gemm._gemm.clear_cache()

    forget_choices()
    yield StandIn(monkeypatch)
    forget_choices()
