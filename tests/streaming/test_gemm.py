import mmap
import re
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from viva_jax.streaming import hosts

M, K, N = 70, 48, 50


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def pinned(array):
    here = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    return jax.device_put(np.array(array), here)


def exact(a, b):
    return np.asarray(a, np.float64) @ np.asarray(b, np.float64)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-5, atol=5e-5)


A, B, C, BIAS = normal(M, K), normal(K, N), normal(M, N), normal(N)


def test_a_matmul_that_can_be_checked_by_hand():
    a, b = np.array([[1.0, 2], [3, 4], [5, 6]]), np.array([[1.0, 0], [1, 1]])
    y = vj.stream_gemm(a, b, np.ones((3, 2)), alpha=2, beta=-1, chunk_shape=(2, 1))
    assert type(y) is np.ndarray and y.dtype == np.float32
    np.testing.assert_array_equal(y, [[5, 3], [13, 7], [21, 11]])


@pytest.mark.parametrize("chunk", [None, (32, N), (M, 16), (32, 16), (32, 16, 20)])
def test_every_way_of_cutting_gives_the_whole_matmul(link, chunk):
    y = vj.stream_gemm(
        A, B, C, alpha=0.5, beta=2.0, bias=BIAS, activation="relu", chunk_shape=chunk
    )
    assert_close(y, np.maximum(0.5 * exact(A, B) + 2 * C + BIAS, 0))


def memory_map(array, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r+")


FORMS = {
    "column-major": lambda x, _: np.asfortranarray(x),
    "strided": lambda x, _: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x, _: x[::-1, ::-1].copy()[::-1, ::-1],
    "float64": lambda x, _: x.astype(np.float64),
    "big-endian": lambda x, _: x.astype(">f4"),
    "memory map": memory_map,
    "pinned": lambda x, _: pinned(x),
}


@pytest.mark.parametrize("form", FORMS)
def test_operands_and_out_may_lie_in_any_form(link, form, tmp_path):
    a, b, c, out = (FORMS[form](x, tmp_path) for x in (A, B, C, np.zeros_like(C)))
    assert not np.asarray(out).any()  # a JAX array may keep what it returns here
    assert vj.stream_gemm(a, b, c, beta=1.0, out=out, chunk_shape=(32, 16)) is out
    assert_close(out, exact(A, B) + C)


@pytest.mark.parametrize("chunk", [(32, N), (32, 16, 20)])
def test_operands_may_be_on_the_device(chunk):
    a, b, c = map(jnp.asarray, (A, B, C))
    assert_close(vj.stream_gemm(a, b, c, beta=1.0, chunk_shape=chunk), exact(A, B) + C)


def test_bfloat16_is_summed_in_float32_and_rounded_once(link):
    a, b = np.ones((4, 1001), jnp.bfloat16), np.ones((1001, 4), jnp.bfloat16)
    y = vj.stream_gemm(a, b, chunk_shape=(4, 4, 3))  # a bfloat16 total would stick near 1024
    assert y.dtype == jnp.bfloat16
    np.testing.assert_array_equal(y, np.full((4, 4), 1001, jnp.bfloat16))


@pytest.mark.parametrize(
    "recipe", ["nvfp4", "w8a8+2:4", vj.Recipe("int4", group_size=32, symmetric=False)], ids=str
)
def test_a_compressed_weight_is_cut_by_columns_on_the_device_or_the_host(link, recipe):
    w = vj.compress(B, recipe)
    expected = vj.linear(A, w, BIAS)
    for b in (w, jax.device_get(w)):
        assert_close(vj.stream_gemm(A, b, bias=BIAS, chunk_shape=(32, 20)), expected)


@pytest.mark.parametrize("shape", [(), (N,), (M, 1)])
def test_c_broadcasts(shape):
    c = np.asarray(normal(1, *shape)[0])
    assert_close(vj.stream_gemm(A, B, c, beta=1.0, chunk_shape=(32, 16)), exact(A, B) + c)


def test_c_is_not_read_when_beta_is_zero():
    assert_close(vj.stream_gemm(A, B, np.full_like(C, np.nan), beta=0), exact(A, B))


def test_c_is_added_unless_beta_says_otherwise():
    assert_close(vj.stream_gemm(A, B, C), exact(A, B) + C)


@pytest.mark.parametrize("order", "CF")
def test_a_float64_total_keeps_its_digits(link, order):
    start = np.array(1e9 + C.astype(np.float64), order=order)
    total = start.copy(order)
    vj.stream_gemm(A, B, total, beta=0.1, out=total, chunk_shape=(32, 16))
    assert_close(total - 0.1 * start, exact(A, B))
    with pytest.raises(TypeError, match="c and out are float64"):
        vj.stream_gemm(A, B, total, out=total, activation="relu")


@pytest.mark.parametrize("name", ["a", "b", "c", "bias", "out"])
def test_a_masked_array_is_refused(name):
    arrays = {"a": A, "b": B, "c": C, "bias": BIAS, "out": C.copy()}
    with pytest.raises(TypeError, match=f"{name} is a masked array"):
        vj.stream_gemm(**arrays | {name: np.ma.masked_greater(arrays[name], 1)})


def test_what_an_earlier_chunk_left_in_a_slot_does_not_reach_a_short_one(link):
    a = A.copy()
    a[:32] = np.inf
    y = vj.stream_gemm(a, B, chunk_shape=(32, 16, 20))
    assert_close(y[32:], exact(A, B)[32:])


def test_an_activation_function_sees_its_present_closure():
    def scaled(y):
        return y * factor

    for factor in (1.0, 3.0):
        assert_close(vj.stream_gemm(A, B, activation=scaled), factor * exact(A, B))


@pytest.mark.parametrize(("m", "k", "n"), [(0, 4, 3), (3, 4, 0), (3, 0, 2), (1, 1, 1)])
def test_empty_and_single_axes(m, k, n):
    a, b, c = normal(m, k), normal(k, n), normal(m, n)
    y = vj.stream_gemm(a, b, c, beta=1.0)
    assert y.shape == (m, n)
    assert_close(y, exact(a, b) + c)


def test_a_short_last_chunk_and_a_second_call_compile_nothing_more(compilations):
    vj.stream_gemm(normal(66, 7), normal(7, 5), chunk_shape=(22, 5))
    assert sum("finish" in name for name in compilations) == 1
    compilations.clear()
    vj.stream_gemm(normal(71, 7), normal(7, 5), chunk_shape=(22, 5))
    assert compilations == []


def test_out_may_be_c(link):
    c = C.copy()
    vj.stream_gemm(A, B, c, beta=1.0, out=c, chunk_shape=(32, 16))
    assert_close(c, exact(A, B) + C)


def test_out_may_interleave_with_an_input():
    both = np.concatenate([A, C], axis=1)
    assert_close(vj.stream_gemm(both[:, :K], B, out=both[:, K:]), exact(A, B))


def test_an_out_that_overlaps_an_input_is_refused_untouched(tmp_path):
    x, eye = normal(9, 8), np.eye(8, dtype=np.float32)
    mapped, host = memory_map(x[:8], tmp_path), pinned(x[:8])
    for name, operands, out in (
        ("a", (x[:8], eye), x[:8]),
        ("b", (eye, x[:8]), x[1:]),
        ("c", (eye, eye, x[:8]), x[1:]),
        ("c", (eye, eye, x[:8].T), x[:8]),
        ("a", (np.load(mapped.filename, mmap_mode="r"), eye), mapped),
        ("a", (host, eye), host),
    ):
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            vj.stream_gemm(*operands, beta=len(operands) - 2, out=out)
    np.testing.assert_array_equal(x, normal(9, 8))


@pytest.mark.parametrize("linux", [True, False])
def test_two_maps_of_a_nameless_file_overlap(linux, monkeypatch, tmp_path):
    if not linux:
        monkeypatch.setattr(hosts, "MAPS", tmp_path / "absent")
    with tempfile.TemporaryFile() as file:
        a = np.memmap(file, np.float32, "w+", shape=A.shape)
        out = np.memmap(file, np.float32, "r+", offset=A.nbytes - 4, shape=C.shape)
        with pytest.raises(ValueError, match="out overlaps a"):
            vj.stream_gemm(a, B, out=out)


@pytest.mark.skipif(not hosts.MAPS.exists(), reason="only Linux tells the file of any map")
def test_plain_maps_overlap_only_within_one_file():
    def mapped(file, shape):
        file.truncate(max(A.nbytes, C.nbytes))
        return np.ndarray(shape, np.float32, mmap.mmap(file.fileno(), 0))

    with tempfile.TemporaryFile() as one, tempfile.TemporaryFile() as other:
        a = mapped(one, A.shape)
        a[:] = A
        assert_close(vj.stream_gemm(a, B, out=mapped(other, C.shape)), exact(A, B))
        with pytest.raises(ValueError, match="out overlaps a"):
            vj.stream_gemm(a, B, out=mapped(one, C.shape))


@pytest.mark.parametrize("empty", [np.empty, pytest.param(vj.pinned_empty, marks=pytest.mark.gpu)])
def test_memory_that_has_one_address_is_not_looked_up_among_the_maps(empty, monkeypatch):
    monkeypatch.setattr(hosts, "file_maps", lambda: pytest.fail("the maps were read"))
    a, out = empty((M + 1, K), np.float32)[1:], empty((M, N), np.float32)
    a[:] = A
    assert_close(vj.stream_gemm(a, B, out=out), exact(A, B))
    with pytest.raises(ValueError, match="out overlaps a"):
        vj.stream_gemm(a, B[:, :K], out=a)


def test_a_jax_array_that_shares_a_map_overlaps_the_files_other_maps(tmp_path):
    a = np.memmap(tmp_path / "a", np.float32, "w+", shape=(M, N))
    held = jax.device_put(np.asarray(a), jax.devices("cpu")[0])
    if not hosts.MAPS.exists() or held.unsafe_buffer_pointer() != a.ctypes.data:
        pytest.skip("needs Linux, and a JAX that takes the map without a copy")
    with pytest.raises(ValueError, match="out overlaps a"):
        vj.stream_gemm(held, C[:N], out=np.memmap(tmp_path / "a", np.float32, "r+", shape=(M, N)))


def test_separate_parts_of_one_file_do_not_overlap(tmp_path):
    path = tmp_path / "both"
    np.concatenate([A.ravel(), C.ravel()]).tofile(path)
    a = np.memmap(path, np.float32, "r", shape=A.shape)
    out = np.memmap(path, np.float32, "r+", offset=A.nbytes, shape=C.shape)
    assert_close(vj.stream_gemm(a, B, out=out), exact(A, B))


@pytest.mark.parametrize("chunk", [None, (32, 16)])
def test_a_small_budget_names_the_smallest_that_works(chunk):
    with pytest.raises(ValueError, match="memory_budget must be at least") as error:
        vj.stream_gemm(A, B, chunk_shape=chunk, memory_budget=100)
    least = int(re.search(r"\d+", str(error.value))[0])
    ledger = vj.MemoryBudget(least + 5).allocate("other", 5)
    assert_close(vj.stream_gemm(A, B, chunk_shape=chunk, memory_budget=ledger), exact(A, B))
    with pytest.raises(ValueError, match=f"at least {least} bytes"):
        vj.stream_gemm(A, B, chunk_shape=chunk, memory_budget=ledger.allocate("more", 1))


@pytest.mark.parametrize(
    ("m", "k", "n"), [(8000, 64, 64), (64, 64, 8000), (400, 400, 400), (96, 4000, 96)]
)
def test_operands_of_ten_times_the_budget_stay_within_it(link, m, k, n):
    a, b = normal(m, k), normal(k, n) / k**0.5
    budget, used = (a.nbytes + b.nbytes) // 10, []

    def live_bytes():
        arrays = [x for x in jax.live_arrays() if len(x.devices()) == 1]
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in arrays}.values())

    before = live_bytes()
    y = vj.stream_gemm(a, b, memory_budget=budget, progress=lambda *_: used.append(live_bytes()))
    assert 0 < max(used) - before <= budget
    assert live_bytes() <= before
    assert_close(y, exact(a, b))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": A.tolist()}, TypeError, "a must be a NumPy array"),
        ({"a": A.astype(int)}, TypeError, "a has dtype int"),
        ({"a": A[0]}, ValueError, r"a has shape \(48,\)"),
        ({"b": B.T}, ValueError, r"b has shape \(50, 48\)"),
        ({"c": C.T}, ValueError, r"c has shape \(50, 70\)"),
        ({"beta": 1.0}, ValueError, "no c was given"),
        ({"alpha": "2"}, TypeError, "alpha must be a real number"),
        ({"bias": BIAS[1:]}, ValueError, r"bias has shape \(49,\)"),
        ({"activation": "swoosh"}, ValueError, "unknown activation"),
        ({"out": C.T.copy()}, ValueError, r"out has shape \(50, 70\)"),
        ({"out": C.astype(int)}, TypeError, "out has dtype int"),
        ({"out": np.broadcast_to(BIAS, (M, N))}, ValueError, "read-only"),
        ({"out": C.copy(), "out_dtype": "float16"}, ValueError, "out is float32"),
        ({"chunk_shape": 8}, TypeError, r"\(rows, columns\)"),
        ({"chunk_shape": (0, 8)}, ValueError, "chunk_shape must be at least 1"),
        ({"memory_budget": "1 GB"}, TypeError, "number of bytes"),
        ({"memory_budget": -1}, ValueError, "not negative"),
        ({"devices": []}, ValueError, "one or more"),
        ({"progress": "yes"}, TypeError, "progress must be"),
        ({"timeline": True}, TypeError, "Timeline"),
    ],
)
def test_a_wrong_call_names_the_culprit(arguments, error, message):
    with pytest.raises(error, match=message):
        vj.stream_gemm(**({"a": A, "b": B} | arguments))


def test_a_device_array_cannot_be_out():
    with pytest.raises(ValueError, match="pinned_host"):
        vj.stream_gemm(A, B, out=jnp.asarray(C))


def test_a_weight_compressed_along_its_columns_is_refused():
    w = jax.eval_shape(lambda: vj.quantize(B, "int8", in_axis=1))
    with pytest.raises(ValueError, match="compressed along k"):
        vj.stream_gemm(A, w)


SEVERAL_DEVICES = """
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 3)
import viva_jax as vj
a, b = np.arange(800.0).reshape(100, 8), jax.numpy.eye(8)[::-1]
def used(**options):
    timeline = vj.Timeline()
    y = vj.stream_gemm(a, b, chunk_shape=(16, 8), timeline=timeline, **options)
    np.testing.assert_array_equal(y, a[:, ::-1])
    return sorted(span.device for span in timeline.spans if span.stage == "product")
assert used() == [0, 0, 0, 1, 1, 2, 2]
assert used(devices=jax.devices()[1:]) == [1] * 4 + [2] * 3
with jax.default_device(jax.devices()[2]):
    assert used() == [2] * 7

a, rows, options = a[:96], jax.P("rows"), {"chunk_shape": (8, 4)}
with jax.set_mesh(jax.make_mesh((3,), ("rows",))):
    sharded, replicated = jax.device_put((a, b), (rows, jax.P()))
    np.testing.assert_array_equal(vj.stream_gemm(sharded, replicated, **options), a[:, ::-1])
    local = jax.shard_map(lambda a, b: vj.stream_gemm(a, b, **options), out_specs=rows)
    np.testing.assert_array_equal(jax.jit(local)(sharded, replicated), a[:, ::-1])
    np.testing.assert_raises_regex(ValueError, "shard_map", jax.jit(vj.stream_gemm), sharded, b)
"""


def test_several_devices_share_the_chunks_and_meshes_work(pytestconfig):
    command = [sys.executable, "-c", SEVERAL_DEVICES]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("chunk", [None, (32, N), (M, 32), (16, 16)])
def test_under_jit_pinned_operands_give_a_pinned_result(chunk):
    @jax.jit
    def product(a, b, c, bias, alpha):
        return vj.stream_gemm(
            a, b, c, alpha=alpha, beta=2.0, bias=bias, activation="relu", chunk_shape=chunk
        )

    y = product(*map(pinned, (A, B, C, BIAS)), 0.5)
    assert y.sharding.memory_kind == "pinned_host"
    assert_close(y, np.maximum(0.5 * exact(A, B) + 2 * C + BIAS, 0))


@pytest.mark.parametrize("columns", [48, N])
def test_under_jit_a_weight_may_be_compressed(columns):
    w = vj.quantize(B[:, :columns], "int4")
    product = jax.jit(lambda a, w: vj.stream_gemm(a, w, chunk_shape=(32, 32)))
    assert_close(product(A, jax.tree.map(pinned, w)), exact(A, vj.decompress(w)))


def test_under_jit_the_budget_bounds_the_chunks():
    a, b = pinned(normal(4096, K)), jnp.asarray(B)
    with pytest.raises(ValueError, match="must be at least") as error:
        jax.eval_shape(lambda a, b: vj.stream_gemm(a, b, memory_budget=100), a, b)
    least = int(re.search(r"\d+", str(error.value))[0])
    y = jax.jit(lambda a, b: vj.stream_gemm(a, b, memory_budget=least))(a, b)
    assert least < a.nbytes // 10
    assert_close(y, exact(a, B))


def test_under_jit_64_bit_indices_work():
    with jax.enable_x64():
        y = jax.jit(lambda a: vj.stream_gemm(a, B, chunk_shape=(16, 16)))(A)
    assert_close(y, exact(A, B))


def test_under_jit_out_is_refused():
    with pytest.raises(ValueError, match="out= does not work under jit"):
        jax.jit(lambda a: vj.stream_gemm(a, B, out=C.copy()))(A)


def test_constants_under_jit_are_streamed_at_once():
    assert_close(jax.jit(lambda c: c + vj.stream_gemm(A, B))(C), exact(A, B) + C)


def test_under_grad_the_loop_is_differentiated():
    gradient = jax.grad(lambda b: vj.stream_gemm(A, b, chunk_shape=(16, N)).sum())(B)
    assert_close(gradient, exact(A.T, np.ones((M, N))))


def test_pinned_arrays_are_numpys_and_keep_their_memory():
    a, out = vj.pinned_empty((40, 8), "bfloat16")[8:], vj.pinned_empty([32, 8], np.float64)
    a[:] = np.arange(8)
    others = [vj.pinned_empty(640, np.uint8) for _ in range(9)]
    for other in others:
        other[:] = 255
    assert type(a) is np.ndarray and vj.pinned_empty((0, 3)).shape == (0, 3)
    vj.stream_gemm(a, np.eye(8, dtype=np.float32), out=out)
    np.testing.assert_array_equal(out, np.tile(np.arange(8), (32, 1)))
    with pytest.raises(ValueError, match="shape must be at least 0"):
        vj.pinned_empty((2, -1))
    with pytest.raises(TypeError, match="dtype must hold plain data"):
        vj.pinned_empty(2, object)
