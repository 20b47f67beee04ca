"""One of the two processes that `test_devices.py` starts, with an address and an index."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType

import viva_jax as vj
from tests.ops.cases import assert_close, loop_over_experts, wide
from tests.ops.eight_devices import (
    BIAS,
    EXPERTS,
    ROWS,
    SIZES,
    W,
    X,
    place,
    run_without_moving_weights,
)


def assert_shards_close(y, expected):
    assert not y.is_fully_addressable
    for shard in y.addressable_shards:
        assert_close(shard.data, expected[shard.index], roundings=2)


def main(address, index):
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=300,
    )
    w, experts = vj.compress([W, EXPERTS], "int4+2:4")
    for kind in (AxisType.Explicit, AxisType.Auto):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"), (kind, kind))
        for split in (place(w, mesh, "a", "b"), vj.compress(place(W, mesh, "a", "b"), "int4+2:4")):
            y = run_without_moving_weights(vj.linear, X, split, BIAS)
            assert_shards_close(y, wide(X) @ wide(w) + BIAS)
        y = run_without_moving_weights(vj.grouped_linear, ROWS, place(experts, mesh, "a"), SIZES)
        assert_shards_close(y, loop_over_experts(wide(ROWS), wide(experts), SIZES))
    print(f"{jax.device_count()} devices agree")


if __name__ == "__main__":
    main(*sys.argv[1:])
