"""The GPU's routing kernel: in the simulator, and on a GPU if there is one."""

import jax
import numpy as np
import pytest

import viva_jax as vj
from tests.kernels.offline import GPUS
from viva_jax.kernels.device import default_gpu
from viva_jax.kernels.routing.problem import RoutingProblem
from viva_jax.ops import routing
from viva_jax.ops.rules import twins

CALL = twins.call
PROBLEMS = [
    RoutingProblem(1, 2048, "bfloat16", 128, 8, True),
    RoutingProblem(7, 2880, "float32", 40, 5, False),
    RoutingProblem(1, 8, "float16", 300, 1, False),
    RoutingProblem(2, 8, "float16", 32, 32, True),
    RoutingProblem(1, 2048, "bfloat16", 128, 8, True, scoring=True),
    RoutingProblem(1, 2880, "bfloat16", 32, 4, True, True, "bfloat16", "float32"),
    RoutingProblem(1, 72, "float16", 168, 11, False, True, "float32", "float16"),
]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_in_the_simulator_it_matches_xla(simulated, problem):
    assert routing.failure(routing.Plan(problem, GPUS["H100"])) is None


@pytest.mark.gpu
@pytest.mark.parametrize("problem", [*PROBLEMS, RoutingProblem(32, 4096, "bfloat16", 512, 8, True)])
def test_on_a_gpu_it_matches_xla(problem):
    assert routing.failure(routing.Plan(problem, default_gpu())) is None


def test_scores_that_are_not_finite_still_give_each_row_a_place(simulated):
    scores = np.float32([[-np.inf, 1e30, -np.inf, -np.inf], [np.nan] * 4, [-np.nan] * 4])
    plan = routing.Plan(RoutingProblem(3, 4, "float32", 4, 2, True), GPUS["H100"])
    rows, sizes, weights, positions = routing.on_kernel((np.float32(np.eye(3, 4)), scores), plan)
    np.testing.assert_array_equal(rows[positions].argmax(-1), [[0, 0], [1, 1], [2, 2]])
    np.testing.assert_array_equal(sizes, [3, 3, 0, 0])
    np.testing.assert_array_equal(weights, [[1, 0], [np.nan] * 2, [np.nan] * 2])


@pytest.mark.parametrize(
    ("tokens", "launches"),
    [((1, 1), ["viva_jax_router"]), ((2, 3), ["viva_jax_routing"]), ((33,), [])],
)
def test_it_takes_few_tokens(simulated, tokens, launches):
    x, router = (jax.ShapeDtypeStruct(shape, "float16") for shape in ((*tokens, 8), (8, 8)))
    _, found = routing.route.eval_shape(routing.Scoring(x, router), 2, True)
    assert simulated == launches and found.positions.shape == (*tokens, 2)


def test_lifting_reaches_a_router_that_the_kernel_would_read(simulated, monkeypatch):
    monkeypatch.setattr(twins, "call", CALL)
    random = np.random.default_rng(0)
    x, router = (np.float16(random.standard_normal(shape)) for shape in ((1, 64), (64, 16)))
    small = vj.quantize(router, "int8")

    def weights(router):
        return routing.route(routing.Scoring(x, router), 2, True)[1].weights

    np.testing.assert_allclose(vj.lift(weights)(small), weights(vj.decompress(small)), atol=1e-2)
    assert "viva_jax_router" in simulated
