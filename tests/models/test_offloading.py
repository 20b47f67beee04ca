"""Models with a memory budget, against the same models without."""

import jax
import numpy as np
import pytest
from flax import nnx

import viva_jax as vj
from tests.models.families import assert_same_tensors, logits_of
from tests.models.tiny import FAMILIES, LLAMA, random_tensors, write_model
from viva_jax.cli import main
from viva_jax.hardware.memory import in_host_memory
from viva_jax.models import Config, generate, load
from viva_jax.models.architecture.offloading import Offloader, Sizes, choose_split
from viva_jax.streaming import weights as streaming
from viva_jax.weights.leaves import tree_bytes

IDS = np.random.default_rng(0).integers(0, 256, (1, 16))


def on_host(module):
    (kind,) = {in_host_memory(leaf) for leaf in jax.tree.leaves(module)}
    return kind


def assert_planned(model, recipe, budget, blocks, expert_blocks):
    options = {"device": "H100", "dtype": "float32", "memory_budget": budget}
    (row,) = (plan := vj.models.plan(model.config, [recipe], **options)).rows
    assert ("on the host" in str(plan)) == bool(row.offload) == bool(model.host_nbytes)
    if found := row.offload:
        assert (found.blocks, found.expert_blocks) == (blocks, expert_blocks)
        assert found.host_bytes == model.host_nbytes
        assert found.tokens_per_second < row.tokens_per_second


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("dense"), num_hidden_layers=7)
    model = load(folder, "int8")
    block = tree_bytes(model.blocks[0])
    return folder, model, block, model.nbytes - 7 * block


@pytest.mark.parametrize(("room", "away"), [(7, 0), (6.9, 5), (5.1, 6), (5, 7), (4, 7)])
def test_the_last_blocks_stay_on_the_host_and_two_pass_through(dense, room, away):
    folder, resident, block, fixed = dense
    model = load(folder, "int8", memory_budget=vj.MemoryBudget(fixed + room * block))
    assert [on_host(one) for one in model.blocks] == [False] * (7 - away) + [True] * away
    assert (model.host_nbytes, model.nbytes) == (away * block, resident.nbytes - away * block)
    assert_planned(model, "int8", fixed + room * block, away, 0)


@pytest.mark.parametrize("budget", [5e9, 19.1e9, 19.23e9, 19.5e9, 38e9])
def test_a_split_of_llama_3_70b_has_room_for_what_an_h200_held_beyond_the_weights(budget):
    block, fixed, beyond = 441_221_120, 3_152_000_000, 360_000_000
    split = choose_split([Sizes(0, 0, block)] * 80, fixed, budget)
    assert budget - 3 * block < fixed + (split.first + 2) * block + beyond <= budget


def test_loading_leaves_room_for_the_block_that_is_being_made(dense, monkeypatch):
    folder, _, block, fixed = dense
    blocks, held, add = [], [], Offloader.add

    def recording(self, new):
        blocks.append(new)
        held.append(sum(not on_host(one) for one in blocks))
        return add(self, new)

    monkeypatch.setattr(Offloader, "add", recording)
    load(folder, "int8", memory_budget=fixed + int(6.9 * block))
    assert len(held) == 7 and max(held) <= 6


def test_an_offloaded_model_does_what_the_resident_one_does_within_its_budget(
    dense, monkeypatch, tmp_path
):
    folder, resident, block, fixed = dense
    model = load(folder, "int8", memory_budget=fixed + 5.1 * block)
    copies, held, fetch = [], [], streaming.fetch

    def recording(leaf):
        copies.append(copy := fetch(leaf))
        held.append(sum(one.nbytes for one in copies if not one.is_deleted()))
        return copy

    with monkeypatch.context() as patch:
        patch.setattr(streaming, "fetch", recording)
        for use in (
            lambda model: generate(model, IDS, max_new_tokens=3),
            lambda model: vj.models.log_likelihood(model, [[5, 9]], [[200, 3]]),
            lambda model: model(IDS),
        ):
            np.testing.assert_array_equal(use(model), use(resident))
    assert max(held) == 2 * block and all(copy.is_deleted() for copy in copies)
    np.testing.assert_allclose(logits_of(model, IDS), resident(IDS), atol=1e-4)
    vj.models.save(tmp_path / "saved", model)
    assert_same_tensors(load(tmp_path / "saved"), resident)


def test_an_adapter_beside_the_model_brings_no_weight_back(dense, tmp_path):
    _, resident, block, fixed = dense
    adapted = vj.training.add_lora(resident, rank=2, rngs=nnx.Rngs(0))
    factors = jax.tree.map(lambda a: a + 0.05, nnx.state(adapted, nnx.LoRAParam))
    nnx.update(adapted, factors)
    vj.models.save(tmp_path / "adapted", adapted)
    model = load(tmp_path / "adapted", memory_budget=fixed + 4 * block)
    assert model.nbytes == fixed + tree_bytes(factors)
    np.testing.assert_allclose(model(IDS), adapted(IDS), atol=1e-4)


def test_the_commands_take_a_budget(dense, capsys):
    folder, _, block, fixed = dense
    flags = [str(folder), "--recipe", "int8", "--memory-budget"]
    assert main(["generate", "--prompt", "a", "--max-new-tokens", "1", *flags, "1e-6"]) == 1
    assert "memory_budget is 1.05 KiB" in capsys.readouterr().err
    budget = str((fixed + 5.5 * block) / 2**30)
    assert main(["plan", "--device", "L4", "--dtype", "float32", *flags, budget]) == 0
    assert "iB: 6 blocks" in capsys.readouterr().out


def test_a_copy_starts_before_the_tree_ahead_of_it_is_used(monkeypatch):
    events = []
    monkeypatch.setattr(streaming, "fetch", lambda n: events.append(-n) or jax.numpy.array(n))
    for tree in streaming.prefetched([1, 2, 3, 4], [(), (0,), (0,), (0,)], lambda: None):
        events.append(int(tree))
    assert events == [-2, -3, 1, 2, -4, 3, 4]


def test_a_budget_that_cannot_serve_is_refused(dense):
    folder, _, block, fixed = dense
    with pytest.raises(ValueError, match=f"memory_budget is .* need {fixed + 4 * block} bytes"):
        load(folder, "int8", memory_budget=fixed + 4 * block - 1)
    with pytest.raises(ValueError, match="on the host; give the recipe to"):
        vj.nn.compress(load(folder, "int8", memory_budget=fixed + 4 * block), "int4")
    with pytest.raises(TypeError, match="memory_budget must be a number of bytes"):
        load(folder, memory_budget="8GB")
    with pytest.raises(ValueError, match="either it or sharding"):
        load(folder, memory_budget=1e9, sharding=jax.devices()[0])


@pytest.mark.parametrize(("family", "recipe"), [("mixtral", "nvfp4"), ("gpt_oss", None)])
def test_experts_come_with_their_scales_though_more_are_chosen_than_there_are_slots(family, recipe):
    changes = {"num_hidden_layers": 6, "num_local_experts": 8, "num_experts_per_tok": 3}
    config = Config.from_dict(LLAMA | FAMILIES[family] | changes | {"sliding_window": 3})
    tensors = random_tensors(config)
    for name in filter(lambda name: "experts" in name and "weight" in name, tensors):
        tensors[name] *= np.geomspace(0.2, 2, 8, dtype=np.float32)[:, None, None]
        tensors[name] = tensors[name] if recipe is None else vj.quantize(tensors[name], recipe)
    resident = vj.models.Decoder(config, tensors)
    experts, expected = tree_bytes(resident.blocks[0].mlp.experts), resident(IDS)
    rest = tree_bytes(resident.blocks[0]) - experts
    # The chosen three of eight exist twice, and their padding may take as much again.
    least = resident.nbytes - 4.5 * experts + 6 * rest // 100
    for budget, away, blocks in [
        (resident.nbytes, 0, 0),
        (resident.nbytes - experts, 3, 0),
        (least, 6, 0),
        (least - 1, 6, 4),
    ]:
        model = vj.models.Decoder(config, tensors, memory_budget=budget)
        assert sum(on_host(block.mlp.experts) for block in model.blocks) == away
        assert sum(on_host(block.self_attn) for block in model.blocks) == blocks
        assert_planned(model, recipe and {"*experts*": recipe}, budget, blocks, away)
        np.testing.assert_allclose(model(IDS), expected, atol=1e-4)
    assert "<host>[8," in (jaxpr := str(jax.make_jaxpr(logits_of)(model, IDS))) and "while" in jaxpr
    if recipe is not None:
        new = generate(model, IDS[0].tolist()[:-1], max_new_tokens=2)
        assert new == generate(resident, IDS[0].tolist()[:-1], max_new_tokens=2)


@pytest.mark.parametrize("sizes", [[0, 2, 0, 0, 1], [1, 1, 0, 3, 0], [1, 1, 1, 1, 1], [0] * 5])
def test_only_chosen_experts_travel_but_for_the_spare_slots_of_the_last_turn(sizes):
    rows, stack, seen = np.ones((6, 1), np.float32), np.arange(1.0, 6).reshape(5, 1, 1), []

    def matmul(rows, stack, sizes):
        jax.debug.callback(lambda stack: seen.extend(np.ravel(stack)), stack)
        return vj.grouped_linear(rows, stack, sizes)

    held = streaming.to_host(jax.numpy.asarray(stack))
    y = streaming.on_chosen_experts(matmul, rows, held, jax.numpy.array(sizes), 2)
    np.testing.assert_array_equal(y, vj.grouped_linear(rows, stack, np.array(sizes)))
    jax.effects_barrier()
    chosen = (np.flatnonzero(sizes) + 1).tolist()
    assert seen[: len(chosen)] == chosen and len(seen) == len(chosen) + len(chosen) % 2
