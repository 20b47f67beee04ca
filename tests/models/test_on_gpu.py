"""A model of SmolLM2's widths on the kernels: 576, which the default group of 128 does not divide.

Weights are random, unless VIVA_JAX_TEST_MODEL names a folder with a model of these widths. Tokens
are 0, 1, 2 and so on, so an embedding cut down to a text's tokens in their order gives that text.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import viva_jax as vj
from tests.models.tiny import LLAMA, random_tensors, reference_logits, write_model
from viva_jax.models import Config

pytestmark = pytest.mark.gpu

SMOLLM2 = {
    "vocab_size": 128,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if "VIVA_JAX_TEST_MODEL" in os.environ:
        return os.environ["VIVA_JAX_TEST_MODEL"]
    folder = tmp_path_factory.mktemp("model")
    tensors = random_tensors(Config.from_dict(LLAMA | SMOLLM2), dtype=jnp.bfloat16)
    write_model(folder, tensors, **SMOLLM2)
    return folder


def exact_logits(model, ids):
    tensors = {name: vj.decompress(w, "float32") for name, w in model.named_weights()}
    return reference_logits(model.config, tensors, ids)


def run(model, ids, backend):
    """The logits, and whether a kernel had a part in them."""
    for _, layer in nnx.iter_modules(model.model.layers):
        if isinstance(layer, vj.nn.Linear):
            layer.backend = backend or layer.backend
    lowered = jax.jit(lambda model, ids: model(ids)).lower(model, ids[None])
    return np.asarray(lowered.compile()(model, ids[None]))[0], "mosaic_gpu" in lowered.as_text()


def assert_nearly_greedy(model, prompt, new):
    """In 16 bits a near tie may go either way, so each token must be close to the best."""
    logits = exact_logits(model, prompt + new[:-1])[len(prompt) - 1 :]
    regret = logits.max(-1) - logits[np.arange(len(new)), new]
    assert (regret <= 0.2 * logits.std(-1)).all()


@pytest.mark.parametrize(
    ("recipe", "tokens", "backend"),
    [
        ("int4", 7, None),
        ("int8+2:4", 7, None),
        ("int4", 128, "pallas"),
        ("2:4", 128, "pallas"),
    ],
)
def test_the_kernels_run_and_agree_with_xla(folder, recipe, tokens, backend):
    model, ids = vj.models.load(folder, recipe), np.arange(tokens)
    assert model.config.hidden_size == 576
    (ours, on_kernels), (xla, also_on_kernels) = run(model, ids, backend), run(model, ids, "xla")
    assert (on_kernels, also_on_kernels) == (True, False)
    exact, norm = exact_logits(model, ids), np.linalg.norm
    assert norm(ours - xla) < 0.05 * norm(exact)
    assert norm(ours - exact) < 1.5 * norm(xla - exact)


def test_generation_on_the_kernels(folder):
    model, prompt = vj.models.load(folder, "int4"), list(range(20))
    new = vj.models.generate(model, prompt, max_new_tokens=20, stop_tokens=())
    assert len(new) == 20
    assert_nearly_greedy(model, prompt, new)


def test_a_short_prompt_through_several_blocks_at_a_time():
    config = Config.from_dict(LLAMA | SMOLLM2 | {"num_hidden_layers": 5})
    model = vj.models.Decoder(config, random_tensors(config, dtype=jnp.bfloat16))
    prompt = list(range(100))
    new = vj.models.generate(model, prompt, max_new_tokens=40, stop_tokens=())
    assert_nearly_greedy(model, prompt, new)


def test_a_model_on_the_host_runs_on_the_gpu_and_stays_on_the_host(folder):
    with jax.default_device(jax.devices("cpu")[0]):
        model = vj.models.load(folder)
    prompt = list(range(20))
    new = vj.models.generate(model, prompt, max_new_tokens=4, stop_tokens=())
    assert_nearly_greedy(model, prompt, new)
    assert model(np.array([prompt])).device.platform == "gpu"
    assert {leaf.device.platform for leaf in jax.tree.leaves(model)} == {"cpu"}
