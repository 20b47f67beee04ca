"""Which recipes fit a model on a device, and about how fast they decode, from its config alone."""

import collections
import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from viva_jax.arguments import read_count
from viva_jax.display import format_bytes, html_table, text_table
from viva_jax.hardware.devices import JAX_MEMORY_FRACTION, DeviceSpec, device_spec
from viva_jax.hardware.memory import Budget, bytes_allowed
from viva_jax.models.architecture.checks import float_dtype, require_context
from viva_jax.models.architecture.config import (
    HEAD_WEIGHT,
    TABLE,
    Config,
    block_config,
    block_prefix,
    tensor_recipes,
)
from viva_jax.models.architecture.offloading import Sizes, choose_split
from viva_jax.models.source import read_config
from viva_jax.planning.estimate import BANDWIDTH_SHARE, matmul_time
from viva_jax.weights.compress import abstract_weight
from viva_jax.weights.leaves import tree_bytes
from viva_jax.weights.recipe import AUTO, AUTO_LINEAR, Recipe
from viva_jax.weights.rules import PresetPattern, RecipeSpec, Rules
from viva_jax.weights.weight import CompressedWeight

DEFAULT_RECIPES = (None, "2:4", "int8", "fp8", "int8+2:4", "nf4", "nvfp4", "int4", "int4+2:4")
DEFAULT_CONTEXT = 4096
PROMPT_CHUNK = 512
# What a block's attention takes beside its bytes.
BLOCK_SECONDS = 5e-6
# Scoring the experts, sorting the tokens by them, and adding up their results.
ROUTING_SECONDS = 4e-6
# Bytes a second from pinned memory, as measured on an H100. GPUs before it have PCIe 4, and half.
PCIE_5_RATE = 44e9


@dataclasses.dataclass(frozen=True)
class Offload:
    """How a recipe runs under the plan's `memory_budget`.

    Attributes:
        host_bytes: The loaded model's `host_nbytes`.
        blocks: How many of the last blocks are on the host as a whole.
        expert_blocks: How many blocks have their experts there.
    """

    host_bytes: int
    blocks: int
    expert_blocks: int
    tokens_per_second: float

    def __str__(self) -> str:
        parts = [f"{self.blocks} blocks"] * bool(self.blocks)
        parts += [f"experts of {self.expert_blocks}"] * bool(self.expert_blocks)
        return f"{format_bytes(self.host_bytes)}: {', '.join(parts)}"


@dataclasses.dataclass(frozen=True)
class Row:
    """One recipe of a `Plan`.

    Attributes:
        weight_bytes: The loaded model's `nbytes`.
        total_bytes: With the KV cache and the working memory.
        fits: Whether that is within what JAX takes by default.
        memory_fraction: If not, the XLA_CLIENT_MEM_FRACTION that would hold it, or None.
        tokens_per_second: Over the whole batch, with the cache full.
        offload: None if the weights fit the plan's `memory_budget`, or no split of them does.
    """

    recipe: str
    weight_bytes: int
    total_bytes: int
    fits: bool
    memory_fraction: float | None
    tokens_per_second: float
    offload: Offload | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """A row for each recipe, and what they have in common. It prints as a table."""

    device: DeviceSpec
    context: int
    batch: int
    cache_bytes: int
    working_bytes: int
    rows: tuple[Row, ...]
    memory_budget: int = 0

    def _cells(self) -> list[tuple[str, ...]]:
        cells: list[tuple[str, ...]] = [("recipe", "weights", "in all", "fits", "tokens/s")]
        for row in self.rows:
            raised = row.memory_fraction and f"at a fraction of {row.memory_fraction:.2f}"
            fits = "yes" if row.fits else raised or "no"
            speed = "" if fits == "no" else _speed(row.tokens_per_second)
            sizes = map(format_bytes, (row.weight_bytes, row.total_bytes))
            cells.append((row.recipe, *sizes, fits, speed))
        if not any(row.offload for row in self.rows):
            return cells
        offloads = (row.offload for row in self.rows)
        more = [(str(o), _speed(o.tokens_per_second)) if o else ("", "") for o in offloads]
        more.insert(0, ("or on the host", "tokens/s"))
        return [left + right for left, right in zip(cells, more, strict=True)]

    def _notes(self) -> list[str]:
        spec = self.device
        basis = "bandwidth and peaks" if spec.sources else "bandwidth, with peaks that are assumed"
        untried = f"None was ever checked on the {spec.name}: they follow from its {basis}."
        offloading = (
            f"Offloading is for memory_budget={self.memory_budget:_} and a link of "
            f"{_link_rate(spec) / 1e9:g} GB/s. It was never timed on a GPU."
        )
        return [
            f"On the {spec.name}, JAX takes {format_bytes(spec.jax_default_bytes)} by default, and "
            f"{format_bytes(spec.usable_bytes)} are usable.",
            f"XLA_CLIENT_MEM_FRACTION raises its fraction from {JAX_MEMORY_FRACTION}.",
            f"Totals include {format_bytes(self.cache_bytes)} of KV cache for {self.batch} x "
            f"{self.context:,} tokens, and {format_bytes(self.working_bytes)} to work in.",
            "Speeds are estimates for decoding with the cache full.",
            *([] if spec.measured else [untried]),
            *([offloading] if any(row.offload for row in self.rows) else []),
        ]

    def __repr__(self) -> str:
        cells = self._cells()
        return text_table(cells, "<>><><>"[: len(cells[0])], ["", *self._notes()])

    def _repr_html_(self) -> str:
        return html_table(self._cells(), self._notes())


def plan(
    source: str | os.PathLike[str] | Config,
    recipes: Sequence[RecipeSpec | None] | RecipeSpec | None = None,
    *,
    device: Any = None,
    context: int | None = None,
    batch: int = 1,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    memory_budget: Budget = None,
) -> Plan:
    """Says which recipes fit on a device and about how fast they decode. It reads no weights.

    Args:
        source: A folder, a name on the Hugging Face hub, or a `Config`.
        recipes: One or a list, each as for `load`; by default the model as it is, and the usual.
        device: As for `device_spec`.
        context: The tokens that the KV cache holds for each sequence; by default 4096, or the
            model's own limit if that is less.
        batch: Sequences decoded together.
        dtype: Of the weights, the activations and the cache; by default the config's.
        revision: A branch, tag or commit on the hub.
        memory_budget: As for `load`; by default what JAX takes, less the cache and room to work.
    """
    spec = device_spec(device)
    read_count("batch", batch)
    if recipes is None:
        recipes = DEFAULT_RECIPES
    listed: Sequence[Any] = recipes if isinstance(recipes, list | tuple) else [recipes]
    chosen = [None if recipe is None else Rules(recipe) for recipe in listed]
    config = source if isinstance(source, Config) else read_config(source, revision)
    context = min(DEFAULT_CONTEXT, config.context_length) if context is None else context
    read_count("context", context)
    require_context(config, context)
    kind = float_dtype((config.dtype or "bfloat16") if dtype is None else dtype)

    blocks = [block_config(config, index) for index in range(config.num_hidden_layers)]
    token_bytes = 2 * batch * config.num_key_value_heads * config.head_dim * kind.itemsize
    cache = len(blocks) * context * token_bytes
    # The most is needed while a chunk of the prompt runs: float32 scores, and the MLP's middle.
    widest = config.num_attention_heads * context + max(map(_mlp_width, blocks))
    working = 4 * batch * (min(PROMPT_CHUNK, context) * widest + config.vocab_size)
    attended = sum(min(context, block.sliding_window or context) for block in blocks)
    beside_matmuls = attended * token_bytes / (BANDWIDTH_SHARE * spec.bandwidth)
    beside_matmuls += sum(BLOCK_SECONDS + ROUTING_SECONDS * bool(b.num_experts) for b in blocks)
    room = max(min(spec.jax_default_bytes, spec.usable_bytes) - cache - working, 0)
    budget = room if memory_budget is None else bytes_allowed(memory_budget)

    def row(rules: Rules | None) -> Row:
        by_name = tensor_recipes(config, rules)
        sizes = tensor_bytes(config, by_name, kind)
        weights = sum(sizes.values())
        total = weights + cache + working
        fits = total <= min(spec.jax_default_bytes, spec.usable_bytes)
        fraction = math.ceil(100 * JAX_MEMORY_FRACTION * total / spec.jax_default_bytes) / 100
        seconds = beside_matmuls + _matmul_seconds(config, by_name, kind, spec, batch)
        return Row(
            kind.name if rules is None else _label(rules),
            weights,
            total,
            fits,
            fraction if not fits and total <= spec.usable_bytes else None,
            batch / seconds,
            _offload(blocks, sizes, budget, batch, seconds, _link_rate(spec)),
        )

    return Plan(spec, context, batch, cache, working, tuple(map(row, chosen)), budget)


def _offload(
    blocks: list[Config],
    sizes: dict[str, int],
    budget: int,
    batch: int,
    seconds: float,
    rate: float,
) -> Offload | None:
    """A step takes its own time and the link's. What little of them overlaps is not counted."""

    def of_block(index: int, block: Config) -> Sizes:
        own = {name: sizes[block_prefix(index) + name] for name in block.block_shapes()}
        experts = sum(size for name, size in own.items() if ".experts." in name)
        return Sizes.of(block, experts, sum(own.values()))

    parts = [of_block(index, block) for index, block in enumerate(blocks)]
    fixed = sum(sizes.values()) - sum(part.experts + part.rest for part in parts)
    first_experts, first, needed = choose_split(parts, fixed, budget)
    if sum(sizes.values()) <= budget or needed > budget:
        return None
    mixtures = [(p.experts, b) for p, b in zip(parts, blocks, strict=True)][first_experts:]
    mixtures = [(size, block) for size, block in mixtures if size]
    rest = sum(part.rest for part in parts[first:])
    moved = rest + sum(size * active_experts(b, batch) / b.num_experts for size, b in mixtures)
    host = rest + sum(size for size, _ in mixtures)
    return Offload(host, len(parts) - first, len(mixtures), batch / (seconds + moved / rate))


def _link_rate(spec: DeviceSpec) -> float:
    return PCIE_5_RATE if spec.compute_capability >= (9, 0) else PCIE_5_RATE / 2


def _speed(tokens_per_second: float) -> str:
    return f"{float(f'{tokens_per_second:.2g}'):,g}"


def _mlp_width(block: Config) -> int:
    """The values that a token has inside the MLP. It goes to each of its experts as a copy."""
    *experts, hidden, inner = block.block_linears()[block.stages["gate_up"][0]]
    return block.num_experts_per_tok * (2 * inner + hidden) if experts else 2 * inner


def active_experts(config: Config, batch: int) -> float:
    """How many of a block's experts a step reads on average, if tokens choose them evenly."""
    return config.num_experts * (1 - (1 - config.num_experts_per_tok / config.num_experts) ** batch)


def _matmuls(config: Config, recipes: dict[str, Recipe], batch: int) -> collections.Counter[Any]:
    """Counts the blocks' matmuls by shape, tokens and recipe.

    A stage's layers join if they are alike. The experts that a step reads count as one matrix,
    with the tokens that each of them gets.
    """
    found = collections.Counter[Any]()
    for index in range(config.num_hidden_layers):
        block = block_config(config, index)
        shapes = block.block_linears()
        for layers in block.stages.values():
            *experts, rows, _ = shapes[layers[0]]
            active = round(active_experts(block, batch)) if experts else 1
            tokens = round(batch * block.num_experts_per_tok / active) if experts else batch
            widths = collections.Counter[Recipe | None]()
            for layer in layers:
                widths[recipes.get(f"{block_prefix(index)}{layer}.weight")] += shapes[layer][-1]
            found.update(((rows, active * n), tokens, recipe) for recipe, n in widths.items())
    return found


def tensor_bytes(config: Config, recipes: dict[str, Recipe], dtype: jnp.dtype) -> dict[str, int]:
    shapes = config.tensor_shapes()
    if HEAD_WEIGHT in recipes:
        shapes[HEAD_WEIGHT] = shapes[TABLE][::-1]
    return {
        n: tree_bytes(abstract_weight(shape, recipes.get(n), dtype, 1 if n == TABLE else None))
        for n, shape in shapes.items()
    }


def _matmul_seconds(
    config: Config, recipes: dict[str, Recipe], dtype: jnp.dtype, spec: DeviceSpec, batch: int
) -> float:
    tied = config.tie_word_embeddings and HEAD_WEIGHT not in recipes
    matmuls = _matmuls(config, recipes, batch)
    head = recipes.get(TABLE if tied else HEAD_WEIGHT)
    matmuls[(config.hidden_size, config.vocab_size), batch, head] += 1
    seconds = 0.0
    for (shape, tokens, recipe), times in matmuls.items():
        weight = abstract_weight(shape, recipe, dtype)
        # Layers round float32 inputs to bfloat16 for the kernels.
        rounded = isinstance(weight, CompressedWeight) and dtype == jnp.float32
        inputs = jnp.dtype(jnp.bfloat16) if rounded else dtype
        seconds += times * matmul_time(spec, weight, tokens, inputs).seconds
    return seconds


def _label(rules: Rules) -> str:
    def name(recipe: Recipe | None) -> str:
        if recipe is None:
            return "as it is"
        format = f"{recipe.format}/{recipe.group_size}" if recipe.group_size else recipe.format
        words = ["+".join(filter(None, (format, recipe.sparsity)))]
        words += [] if recipe.symmetric else ["asymmetric"]
        return " ".join(words + [f"with {recipe.input_format} inputs"] * bool(recipe.input_format))

    names = {p: name(one) for p, one in rules.rules.items() if not isinstance(p, PresetPattern)}
    if rules.has_preset:
        names["*"] = AUTO if rules.rules["*"] == AUTO_LINEAR else f"{AUTO} with {names['*']}"
    if list(names) == ["*"]:
        return names["*"]
    return ", ".join(f"{pattern}: {text}" for pattern, text in names.items())
