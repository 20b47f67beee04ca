"""The CUDA libraries that the kernels are compared with, called through PyTorch."""

import copy
import functools
import gc

import torch

from viva_jax.kernels.tuning.timing import copy_count, in_turns

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
DTYPES = {"bf16": BF16, "int8": torch.int8, "fp8": FP8}
HUMMING_FORMATS = {
    "int4": {"dtype": "uint4", "group_size": 128},
    "int3": {"dtype": "uint3", "group_size": 128},
    "int2": {"dtype": "uint2", "group_size": 64},
    "int8": {"dtype": "uint8"},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}
HUMMING_INPUTS = {"": None, "int8": {"dtype": "int8"}, "fp8": {"dtype": "float8e4m3"}}
HUMMING_CASES = (*HUMMING_FORMATS, "int4 by fp8", "int4 by int8", "mxfp4 by fp8")

torch.set_grad_enabled(False)
torch.backends.cuda.matmul.allow_tf32 = True  # for the references


def versions():
    import importlib.metadata

    return {
        "PyTorch": torch.__version__,
        "cuSPARSELt": str(torch.backends.cusparselt.version()),
        "Humming": importlib.metadata.version("humming-kernels"),
    }


def require_close(name, y, answer, limit=0.01):
    error = ((y.float() - answer).norm() / answer.norm()).item()
    if not error < limit:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.3g}")


def graph_timer(function, weights, seconds):
    """Like `Rotation.timer`: replays a CUDA graph of one call for each weight."""
    function(weights[0])
    torch.cuda.synchronize()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):  # torch.cuda.graph would also collect garbage, which is slow
        gc.disable()  # freeing an earlier graph would spoil the capture
        graph.capture_begin()
        results = [function(weight) for weight in weights]
        graph.capture_end()
        gc.enable()

    def measure(repeats, keep=(results, weights, function)):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(repeats):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / repeats

    repeats = max(1, round(seconds / measure(1)))
    return lambda: measure(repeats) / len(weights) * 1e6


def normal(*shape, dtype=BF16):
    values = torch.randn(*shape, device="cuda")
    return ((values * 30).round().clamp(-127, 127) if dtype == torch.int8 else values).to(dtype)


def _checked_timer(name, function, x, dense, weight, nbytes, seconds, limit=0.01):
    require_close(name, function(weight), x.float() @ dense.float().T, limit)
    weights = [copy.deepcopy(weight) for _ in range(copy_count(nbytes, len(x)))]
    return graph_timer(function, weights, seconds)


def cublas(kind, tokens, inputs, outputs, seconds):
    x, w = (normal(rows, inputs, dtype=DTYPES[kind]) for rows in (tokens, outputs))
    one = torch.ones((), device="cuda")
    function = {
        "bf16": lambda w: x @ w.T,
        "int8": lambda w: torch._int_mm(x, w.T),
        "fp8": lambda w: torch._scaled_mm(x, w.T, one, one, out_dtype=BF16, use_fast_accum=False),
    }[kind]
    return _checked_timer(f"cuBLAS {kind}", function, x, w, w, w.nbytes, seconds)


def cublas_block_fp8(tokens, inputs, outputs, seconds):
    """A scale for each 128 inputs of a token, and for each 128 x 128 of the weight."""
    x, w = (normal(rows, inputs, dtype=FP8) for rows in (tokens, outputs))
    scales = [torch.ones(inputs // 128, n, device="cuda").T for n in (tokens, outputs // 128)]

    def function(w):
        return torch._scaled_mm(x, w.T, scales[0], scales[1].contiguous().T, out_dtype=BF16)

    return _checked_timer("cuBLAS block fp8", function, x, w, w, w.nbytes, seconds)


@functools.lru_cache(maxsize=3)
def _pruned(kind, inputs, outputs):
    values = normal(outputs, inputs // 4, 4, dtype=DTYPES[kind]).float()
    score = torch.rand_like(values) + torch.arange(4, device="cuda") * 1e-6
    rank = sum((score[..., i : i + 1] > score).int() for i in range(4))
    keep = (rank < 2) & ((rank < 2).cumsum(-1) <= 2)
    dense = (values * keep).view(outputs, inputs).to(DTYPES[kind])
    return dense, torch._cslt_compress(dense)


def cusparselt(kind, tokens, inputs, outputs, seconds):
    """After the library's own search for its fastest algorithm. Tokens are padded to eights."""
    x, out = (
        normal(tokens + -tokens % 8, inputs, dtype=DTYPES[kind]),
        None if kind == "bf16" else BF16,
    )
    dense, packed = _pruned(kind, inputs, outputs)
    found = torch._C._cusparselt.mm_search(packed, x.T, None, None, out, False)
    best = dict(zip(("alg_id", "split_k", "split_k_mode"), found, strict=False))

    def function(w):
        return torch._cslt_sparse_mm(w, x.T, out_dtype=out, **best).T

    return _checked_timer(f"cuSPARSELt {kind}", function, x, dense, packed, packed.nbytes, seconds)


class Humming:
    """One quantized layer. It compiles the kernels that its own heuristics pick for `tokens`."""

    def __init__(self, format, inputs, outputs, tokens):
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        format, _, input_format = format.partition(" by ")
        self._format, self._dense = format, normal(outputs, inputs)
        schemas = [s and dict(s) for s in (HUMMING_FORMATS[format], HUMMING_INPUTS[input_format])]
        layer = HummingLayer(outputs, inputs, *schemas, torch_dtype=BF16).cuda()
        layer.load_from_unquantized(self._dense)
        layer.transform()
        ranges = get_heuristics_config(layer.humming_config)
        used = [r for r in ranges if any(r[0] < count <= r[1] for count in tokens)]
        self._layer, self._options = layer, []
        for pdl in (False, True):
            configs = [[low, high, config | {"use_pdl": pdl}] for low, high, config in used]
            self._options.append({"tuning_config": configs, "use_pdl": pdl})
            layer(normal(tokens[0], inputs), **self._options[-1])

    def timer(self, tokens, seconds):
        x = normal(tokens, self._dense.shape[1])
        nbytes = sum(parameter.nbytes for parameter in self._layer.parameters())

        # Against the weight before rounding.
        limit = {"int8": 0.03, "int3": 0.4, "int2": 0.8}.get(self._format, 0.2)

        def timer(options):
            name, weight = f"Humming {self._format}", (self._dense, self._layer, nbytes)
            return _checked_timer(
                name, lambda layer: layer(x, **options), x, *weight, seconds, limit
            )

        # The faster of its two launch modes: with programmatic dependent launch, and without.
        timers = [timer(options) for options in self._options]
        times = in_turns(dict(enumerate(timers)), 3 if tokens < 1024 else 1)
        return timers[min(times, key=times.get)]


def grouped(sizes, inputs, outputs, seconds):
    x, w = normal(int(sum(sizes)), inputs), normal(len(sizes), outputs, inputs)
    ends = torch.tensor(sizes, device="cuda").cumsum(0).int()

    def function(w):
        return torch._grouped_mm(x, w.transpose(1, 2), ends)

    parts = [
        rows.float() @ expert.float().T for rows, expert in zip(x.split(sizes), w, strict=True)
    ]
    require_close("torch._grouped_mm", function(w), torch.cat(parts))
    return graph_timer(function, [w.clone() for _ in range(copy_count(w.nbytes, len(x)))], seconds)
