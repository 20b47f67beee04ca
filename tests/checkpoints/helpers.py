"""Safetensors by hand, independent of the code under test, and a comparison of bits."""

import json

import jax
import jax.numpy as jnp
import numpy as np

BF16, E4M3, E8M0 = map(jnp.dtype, ("bfloat16", "float8_e4m3fn", "float8_e8m0fnu"))
TAGS = {
    "uint8": "U8",
    "int8": "I8",
    "int32": "I32",
    "uint32": "U32",
    "int64": "I64",
    "bool": "BOOL",
    "float16": "F16",
    "float32": "F32",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
}


def split_file(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def join_file(path, header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def write_raw(path, tensors, metadata=None):
    header, data = {"__metadata__": metadata or {"format": "pt"}}, b""
    for name, array in tensors.items():
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": TAGS[array.dtype.name], "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    return join_file(path, header, data)


def read_raw(path):
    header, data = split_file(path)
    metadata, dtypes = header.pop("__metadata__"), {tag: name for name, tag in TAGS.items()}
    tensors = {
        name: np.frombuffer(data[slice(*v["data_offsets"])], jnp.dtype(dtypes[v["dtype"]]))
        .reshape(v["shape"])
        .copy()
        for name, v in header.items()
    }
    return tensors, metadata


def write_checkpoint(folder, tensors, quantization=None, **config):
    folder.mkdir(exist_ok=True)
    write_raw(folder / "model.safetensors", tensors)
    config |= {} if quantization is None else {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    return folder


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
