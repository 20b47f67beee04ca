import jax
import pytest

from tests.ops.cases import StandIn
from viva_jax.ops import gemm, linear


@pytest.fixture(autouse=True)
def exact_references(request):
    """On a GPU, plain float32 products would otherwise round to TF32."""
    if jax.default_backend() == "cpu" or request.node.name.startswith("test_float32_keeps"):
        yield
    else:
        with jax.default_matmul_precision("highest"):
            yield


@pytest.fixture
def kernel(monkeypatch):
    def forget_choices():
        linear._apply.clear_cache()
        gemm._gemm.clear_cache()

    forget_choices()
    yield StandIn(monkeypatch)
    forget_choices()
