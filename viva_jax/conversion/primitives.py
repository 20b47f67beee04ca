"""All that lifting knows of JAX's primitives and their parameters, which change between releases.

A rule takes the interpreter, an equation that a view enters, and its operands. It returns the
results, or raises an `UnsupportedError`.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal
from jax.sharding import NamedSharding, PartitionSpec

from viva_jax.conversion import control
from viva_jax.conversion.contractions import Contraction, PendingMatmul
from viva_jax.conversion.leaves import Probe
from viva_jax.conversion.views import PICKS, UnsupportedError, Update, View, is_view
from viva_jax.kernels.api import Operands
from viva_jax.ops.ends import normed
from viva_jax.ops.options import Options, finish
from viva_jax.ops.rules import autodiff
from viva_jax.ops.rules.twins import twin_of
from viva_jax.ops.xla import grouped
from viva_jax.weights.sharding import entries_of, names_of, typed_spec
from viva_jax.weights.weight import FLOAT_DTYPES

Equation: TypeAlias = Any  # a `JaxprEqn`, whose annotations do not say that variables have shapes

_LIBRARIES = (f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


class Interpreter(Protocol):
    """What rules ask of `lifting.Interpreter`, which describes it."""

    @property
    def rule(self) -> str | None: ...
    def but(
        self, *, rule: str | None = None, caller: str | None = None, backend: str = "auto"
    ) -> "Interpreter": ...
    def line(self, eqn: Equation) -> str: ...
    def evaluate(self, jaxpr: Any, *operands: Any) -> list[Any]: ...
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any: ...
    def dense(self, view: View, reason: str, line: str) -> jax.Array: ...
    def multiply(self, product: PendingMatmul, line: str) -> Any: ...
    def look_up(self, view: View, axes: set[int], line: str) -> jax.Array: ...


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, which before JAX 0.11 a `ClosedJaxpr` held."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def line_of(eqn: Equation) -> str:
    return source_info_util.summarize(eqn.source_info)


@contextlib.contextmanager
def context_of(eqn: Equation) -> Iterator[None]:
    """The mesh, names and source line that an equation was traced under."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with source, eqn.ctx.manager:
        yield


def bind(eqn: Equation, *operands: Any) -> list[Any]:
    """Runs an equation as it is, with any rules of its own."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def apply(run: Interpreter, eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """The results of an equation that a view enters."""
    name = eqn.primitive.name
    if name in _RULES:
        return _RULES[name](run, eqn, *(v.dense if isinstance(v, Update) else v for v in operands))
    if name in ("add", "add_any", "sub"):
        return [_add(eqn, *operands)]
    view = next(filter(is_view, operands))
    if name not in _VIEWS or sum(map(is_view, operands)) > 1:
        raise UnsupportedError(view, f"it is an operand of `{name}`")
    operands = [v.dense if isinstance(v, Update) else v for v in operands]
    results = _VIEWS[name](eqn, *operands)
    results = results if isinstance(results, list) else [results]
    return [_follow(run, eqn, operands, view, i, result) for i, result in enumerate(results)]


def _follow(
    run: Interpreter, eqn: Equation, operands: Sequence[Any], old: View, index: int, new: View
) -> Any:
    """Gives a new view its type, its update, and a way to be looked up."""

    def instead(value: Any) -> list[Any]:
        return [value if operand is old else operand for operand in operands]

    update = old.update and _follow_update(eqn, instead(old.update))[index]
    aval = eqn.outvars[index].aval
    new = dataclasses.replace(new, aval=aval, update=update, rows=None)
    if rows := old.rows:
        return dataclasses.replace(new, rows=lambda: bind(eqn, *instead(rows()))[index])
    left = {f.axis for f in new.factors()} - {PICKS}
    gone = {f.axis for f in old.factors()} - {PICKS, *left}
    if gone and eqn.primitive.name in ("gather", "slice", "dynamic_slice"):
        look_up = functools.partial(run.look_up, new, gone, run.line(eqn))
        if len(left) <= 1:
            return look_up()
        if eqn.primitive.name == "gather":  # experts, if a matmul follows; else rows of a table
            return dataclasses.replace(new, rows=look_up)
    return new


# Views


def _reshape(eqn: Equation, view: View, *_: Any) -> View:
    if eqn.params.get("dimensions") is not None and eqn.primitive.name == "reshape":
        view = view.transposed(eqn.params["dimensions"])
    return view.reshaped(eqn.outvars[0].aval.shape)


def _broadcast(eqn: Equation, view: View) -> View:
    if eqn.outvars[0].aval.size != view.aval.size:
        raise UnsupportedError(view, "it is broadcast")
    return _reshape(eqn, view.transposed(np.argsort(eqn.params["broadcast_dimensions"]).tolist()))


def _cast(eqn: Equation, view: View) -> View:
    if (dtype := eqn.outvars[0].aval.dtype).name not in (*FLOAT_DTYPES, "float64"):
        raise UnsupportedError(view, f"it is cast to {dtype}")
    return view


def _stop_gradient(eqn: Equation, view: View) -> View:
    return view if isinstance(view.weight, Probe) else lax.stop_gradient(view)


def _scale(eqn: Equation, left: Any, right: Any = -1.0) -> View:
    view, factor = (left, right) if is_view(left) else (right, left)
    divides = eqn.primitive.name == "div"
    if np.size(factor) != 1 or (divides and view is right):
        raise UnsupportedError(view, f"it is an operand of `{eqn.primitive.name}`")
    factor = jnp.asarray(factor, jnp.float32).reshape(())
    return view.scaled(1 / factor if divides else factor)


def _slice(eqn: Equation, view: View) -> View:
    steps = eqn.params["strides"] or itertools.repeat(1)
    cuts = zip(eqn.params["start_indices"], eqn.outvars[0].aval.shape, steps, strict=False)
    for dim, (start, size, step) in enumerate(cuts):
        view = view.sliced(dim, int(start), size, int(step))
    return view


def _dynamic_slice(eqn: Equation, view: View, *starts: Any) -> View:
    for dim, (start, size) in enumerate(zip(starts, eqn.params["slice_sizes"], strict=True)):
        known = isinstance(eqn.invars[dim + 1], Literal)
        view = view.sliced(dim, int(start) if known else jnp.asarray(start), size)
    return view


def _split(eqn: Equation, view: View) -> list[View]:
    """Also `unstack`."""
    axis = eqn.params["axis"]
    sizes = list(map(int, eqn.params.get("sizes", [1] * len(eqn.outvars))))
    pieces = zip(itertools.accumulate(sizes, initial=0), sizes, eqn.outvars, strict=False)
    return [view.sliced(axis, start, size).reshaped(var.aval.shape) for start, size, var in pieces]


def _gather(eqn: Equation, view: View, indices: Any) -> View:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    cut = [d for d, size in enumerate(sizes) if size != view.shape[d] or size == 1]
    batched = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    shape, indices = indices.shape[:-1], jnp.asarray(indices)
    chosen = {d: indices[..., i] for i, d in enumerate(numbers.start_index_map)}
    chosen |= {d: lax.broadcasted_iota(jnp.int32, shape, i) for d, i in batched.items()}
    if any(sizes[d] != 1 or (d not in chosen and view.shape[d] > 1) for d in cut) or 0 in shape:
        raise UnsupportedError(view, "a gather takes parts of its rows")
    result = view.gathered({d: chosen[d] for d in cut if d in chosen}, shape)
    if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = eqn.params["fill_value"]
        if fill is not None and fill != 0 and not np.isnan(fill):
            raise UnsupportedError(view, f"a gather fills with {fill}")
        inside = [(i >= 0) & (i <= view.shape[d] - sizes[d]) for d, i in chosen.items()]
        factor = jnp.where(functools.reduce(jnp.logical_and, inside), 1, 0 if fill == 0 else np.nan)
        result = result.scaled(factor)
    dropped = (*numbers.collapsed_slice_dims, *batched)
    offsets = (len(shape) + d for d in range(len(sizes)) if d not in dropped)
    picks = iter(range(len(shape)))
    rank = eqn.outvars[0].aval.ndim
    return result.transposed(
        [next(offsets if d in numbers.offset_dims else picks) for d in range(rank)]
    )


def _constrain(view: View, sharding: Any) -> View:
    if not isinstance(sharding, NamedSharding):
        return view
    entries = view.entries(entries_of(sharding.spec, len(view.dims)))
    if isinstance(view.weight, Probe):
        view.weight.splits.extend(axis for axis, entry in enumerate(entries) if entry)
    return dataclasses.replace(view, placement=(sharding.mesh, entries))


def _reshard(eqn: Equation, view: View) -> View:
    sharding = eqn.params["dst_sharding"]
    if not sharding.mesh.auto_axes:
        return _constrain(view, sharding)

    def entering(leaf: jax.Array) -> jax.Array:
        """Where `auto_axes` begins, types forget those axes, and nothing moves."""
        explicit = set(sharding.mesh.explicit_axes)
        spec = (tuple(n for n in names_of(e) if n in explicit) or None for e in typed_spec(leaf))
        return jax.sharding.reshard(leaf, sharding.update(spec=PartitionSpec(*spec)))

    return jax.tree.map(entering, view)


def _same(eqn: Equation, view: View) -> View:
    return view


_VIEWS: dict[str, Callable[..., Any]] = {
    "transpose": lambda eqn, view: view.transposed(eqn.params["permutation"]),
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _cast,
    "stop_gradient": _stop_gradient,
    "mul": _scale,
    "div": _scale,
    "neg": _scale,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "unstack": _split,
    "gather": _gather,
    "sharding_constraint": lambda eqn, view: _constrain(view, eqn.params["sharding"]),
    "reshard": _reshard,
    **dict.fromkeys(("copy", "name", "pvary", "layout_constraint"), _same),
}


# Updates of low rank


def _add(eqn: Equation, left: Any, right: Any) -> View:
    view, update = (left, right) if is_view(left) else (right, left)
    subtracts = eqn.primitive.name == "sub"
    fits = isinstance(update, Update) and update.dense.shape == view.shape
    if not fits or view.rows or (subtracts and view is right):
        raise UnsupportedError(view, f"it is an operand of `{eqn.primitive.name}`")
    if subtracts:
        update = Update(-update.dense, update.factors and (-update.factors[0], update.factors[1]))
    if view.update is not None:
        pairs = view.update.factors, update.factors
        joined: Any = all(pairs) and tuple(map(jnp.concatenate, zip(*pairs, strict=True), (1, 0)))
        update = Update(view.update.dense + update.dense, joined or None)
    return dataclasses.replace(view, update=update)


def _is_low_rank(eqn: Equation) -> bool:
    """Whether a `dot_general` sums over fewer places than either operand keeps."""
    (ins, _), (batch, _) = eqn.params["dimension_numbers"]
    left, right = (var.aval for var in eqn.invars)
    rank, stack = (math.prod(left.shape[d] for d in dims) for dims in (ins, batch))
    return rank * rank * stack < min(left.size, right.size)


def _follow_update(eqn: Equation, operands: Sequence[Any]) -> list[Update]:
    name = eqn.primitive.name
    (place,) = (i for i, value in enumerate(operands) if isinstance(value, Update))
    update = operands[place]

    def on(value: jax.Array) -> list[Any]:
        return bind(eqn, *operands[:place], value, *operands[place + 1 :])

    factors = None
    if update.factors is not None:
        a, b = update.factors
        if name == "transpose":
            factors = (b.T, a.T) if tuple(eqn.params["permutation"]) == (1, 0) else (a, b)
        elif name == "convert_element_type" or _VIEWS[name] is _same:
            factors = a, b
        elif name in ("mul", "div", "neg"):
            factors = a, on(b.astype(update.dense.dtype))[0]
    return [Update(dense, factors) for dense in on(update.dense)]


def without_views(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """Runs an equation as it is, and keeps track of the products that could update a weight."""
    name, updates = eqn.primitive.name, [isinstance(value, Update) for value in operands]
    if sum(updates) == 1 and name in ("transpose", "reshape", "convert_element_type", "mul", "div"):
        scalars = all(np.size(v) == 1 for v in operands if not isinstance(v, Update))
        if scalars and (updates[0] or name == "mul"):
            return _follow_update(eqn, operands)
    operands = [value.dense if isinstance(value, Update) else value for value in operands]
    results = bind(eqn, *operands)
    if name != "dot_general" or not _is_low_rank(eqn):
        return results
    (a, b), ((a_in, b_in), _) = operands, eqn.params["dimension_numbers"]
    if (a.ndim, b.ndim, results[0].ndim, len(a_in)) != (2, 2, 2, 1):
        return [Update(results[0])]
    return [Update(results[0], (a if a_in[0] == 1 else a.T, b if b_in[0] == 0 else b.T))]


# Matmuls


def _product(
    eqn: Equation, x: Any, view: View, paired: Contraction, group_sizes: Any
) -> PendingMatmul:
    aval = eqn.outvars[0].aval
    if not {x.dtype.name, aval.dtype.name} <= set(FLOAT_DTYPES):
        raise UnsupportedError(view, f"it is multiplied by {x.dtype}, into {aval.dtype}")
    x = x if isinstance(x, jax.Array) else jnp.asarray(x)
    order = tuple(range(aval.ndim))
    return PendingMatmul(x, view, group_sizes, paired, eqn.params["precision"], aval, order)


def _dot_general(run: Interpreter, eqn: Equation, left: Any, right: Any) -> list[Any]:
    if is_view(left) and is_view(right):
        lesser = min(left, right, key=lambda view: (view.rows is None, view.aval.size))
        if _is_low_rank(eqn) and not (left.rows or right.rows):
            reason = "it is a factor of a low-rank product"
            return without_views(eqn, [run.dense(v, reason, run.line(eqn)) for v in (left, right)])
        raise UnsupportedError(lesser, "it is multiplied by another weight")
    ins, batch = (tuple(map(tuple, pair)) for pair in eqn.params["dimension_numbers"])
    if is_view(right):
        product = _product(eqn, left, right, Contraction(*ins, *batch), None)
    else:
        product = _product(eqn, right, left, Contraction(*ins[::-1], *batch[::-1]), None)
        order, lead, split = product.order, len(batch[0]), right.ndim - len(ins[0])
        order = (*order[:lead], *order[split:], *order[lead:split])
        product = dataclasses.replace(product, order=order)
    return [run.multiply(product, run.line(eqn))]


def _ragged_dot(run: Interpreter, eqn: Equation, x: Any, view: Any, *others: Any) -> list[Any]:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    ins, (batch, _) = numbers.dot_dimension_numbers
    if is_view(x):
        raise UnsupportedError(x, "it is the rows of a ragged matmul")
    by_rows = x.ndim == 2 and len(ins[0]) == 1 and len(numbers.rhs_group_dimensions) == 1
    if batch or not by_rows or eqn.params["group_offset"] is not None or view.update is not None:
        raise UnsupportedError(view, "a ragged matmul has a batch, an offset or an update")
    paired = Contraction(tuple(ins[0]), tuple(ins[1]), w_group=tuple(numbers.rhs_group_dimensions))
    return [run.multiply(_product(eqn, x, view, paired, others[0]), run.line(eqn))]


def _custom_vmap(run: Interpreter, eqn: Equation, *operands: Any) -> list[Any]:
    """Our own matmul is written out in plain steps, which lifting then fuses again."""
    options = getattr(eqn.params["rule"], "options", None)
    if not isinstance(options, Options):
        return run.evaluate(eqn.params["call"], *operands)

    def plainly(operands: Operands) -> jax.Array:
        weights: Any
        x, weights, biases, sizes, _, residual, _ = normed(operands, options)
        given: Any = {"preferred_element_type": jnp.float32}
        with jax.default_matmul_precision(options.precision):
            sums = [
                jnp.dot(x, w, **given) if sizes is None else lax.ragged_dot(x, w, sizes, **given)
                for w in weights
            ]
        sums = [grouped.add_bias(y, bias, sizes) for y, bias in zip(sums, biases, strict=True)]
        y = finish(sums, options.activation, options.out_dtype, residual)
        return grouped.zero_past_groups(y, sizes)

    _, (given,) = eqn.params["in_tree"].unflatten(operands)
    return [run.but(backend=options.backend).call(plainly, given)]


def _twin(run: Interpreter, eqn: Equation, *operands: Any) -> list[Any]:
    """One of our kernels that reads a plain weight, as the router's does, gives way to its twin."""
    return run.call(twin_of(eqn.params), *operands)


def join(eqn: Equation, operands: Sequence[Any]) -> PendingMatmul | None:
    """The product that also does this equation's work, if there is one."""
    name, aval = eqn.primitive.name, eqn.outvars[0].aval
    product, *others = sorted(operands, key=lambda value: not isinstance(value, PendingMatmul))
    joined = None
    if name == "transpose":
        order = tuple(product.order[axis] for axis in eqn.params["permutation"])
        joined = dataclasses.replace(product, order=order)
    elif name == "convert_element_type" and aval.dtype.name in FLOAT_DTYPES:
        joined = product
    elif name == "add" and isinstance(others[0], jax.Array | np.ndarray):
        joined = product.biased(others[0]) or product.added_to(others[0])
    elif name == "mul" and isinstance(others[0], PendingMatmul):
        joined = product.gating(others[0]) or others[0].gating(product)
    return joined and dataclasses.replace(joined, aval=aval)


def sharing_key(eqn: Equation, operands: Sequence[Any]) -> Hashable | None:
    """Equal for casts and steps on an index that repeat, as before a gate and its `up`."""
    if not eqn.outvars:
        return None
    name, aval = eqn.primitive.name, eqn.outvars[0].aval
    on_index = name in ("lt", "add", "sub", "mul", "select_n") and not aval.shape
    if not on_index and name != "convert_element_type":
        return None
    pairs = zip(eqn.invars, operands, strict=True)
    return name, aval, *(repr(value) if isinstance(v, Literal) else id(value) for v, value in pairs)


def formula(eqn: Equation, operands: Sequence[str]) -> str:
    """Spells out what an equation computes from operands that are spelled out."""
    name = eqn.primitive.name
    if name == "copy":
        return operands[0]
    if name == "jit":
        return formula_of(eqn.params["jaxpr"], operands)
    if name == "custom_jvp_call":  # defined elsewhere, it may have another derivative
        source = opened(eqn.params["call_jaxpr"])[0].debug_info.func_src_info
        return f"{formula_of(eqn.params['call_jaxpr'], operands)} by {source}"
    operands = sorted(operands) if name in ("add", "mul") else operands
    return f"{name}{eqn.params.get('y', '')}({', '.join(operands)})"


def formula_of(jaxpr: Any, operands: Sequence[str]) -> str:
    """The same for a short jaxpr with one result."""
    jaxpr, consts = opened(jaxpr)
    if consts or len(jaxpr.outvars) != 1 or len(jaxpr.eqns) > LONGEST_ACTIVATION:
        return "?"
    spelled = dict(zip(jaxpr.invars, operands, strict=True))
    for eqn in jaxpr.eqns:
        text = formula(eqn, [spell(var, spelled) for var in eqn.invars])
        spelled.update(dict.fromkeys(eqn.outvars, text))
    return spell(jaxpr.outvars[0], spelled)


def spell(var: Any, spelled: dict[Any, str]) -> str:
    return str(np.asarray(var.val)) if isinstance(var, Literal) else spelled[var]


LONGEST_ACTIVATION = 12  # equations


# Calls and control flow


def _body(run: Interpreter, jaxpr: Any, *first: Any) -> control.Body:
    return functools.partial(run.evaluate, jaxpr, *first)


def _dense(run: Interpreter, eqn: Equation) -> control.Dense:
    return functools.partial(run.dense, line=run.line(eqn))


def _types(jaxpr: Any) -> list[Any]:
    return [var.aval for var in opened(jaxpr)[0].invars]


def _source_file(jaxpr: Any) -> str:
    return opened(jaxpr)[0].debug_info.func_filename or ""


def _jit(run: Interpreter, eqn: Equation, *operands: Any) -> list[Any]:
    def placed(value: Any, sharding: Any) -> Any:
        if is_view(value) or not isinstance(sharding, NamedSharding):
            return _constrain(value, sharding)
        explicit = sharding.mesh.explicit_axes
        return (jax.sharding.reshard if explicit else lax.with_sharding_constraint)(value, sharding)

    if _source_file(eqn.params["jaxpr"]).startswith(_LIBRARIES):
        run = run.but(caller=run.line(eqn))
    results = run.evaluate(eqn.params["jaxpr"], *map(placed, operands, eqn.params["in_shardings"]))
    return list(map(placed, results, eqn.params["out_shardings"]))


def _call(run: Interpreter, eqn: Equation, *operands: Any) -> list[Any]:
    return run.evaluate(eqn.params.get("call_jaxpr") or eqn.params["jaxpr"], *operands)


def _each(run: Interpreter, eqn: Equation, *operands: Any) -> list[Any]:
    """`device_put` and `optimization_barrier`, which take several operands and change none."""
    if eqn.primitive.name == "optimization_barrier":
        return list(lax.optimization_barrier(tuple(map(control.settled, operands))))
    places = zip(map(control.settled, operands), eqn.params["devices"], strict=True)
    return [
        _constrain(value, place)
        if is_view(value) and (place is None or isinstance(place, NamedSharding))
        else jax.device_put(value, place)
        for value, place in places
    ]


def _remat(run: Interpreter, eqn: Equation, *operands: Any) -> list[Any]:
    prevent_cse = bool(np.any(eqn.params["prevent_cse"]))
    body = _body(run, eqn.params["jaxpr"])
    return control.remat(body, operands, prevent_cse=prevent_cse, policy=eqn.params["policy"])


def _scan(run: Interpreter, eqn: Equation, *operands: Any) -> list[Any]:
    params = eqn.params
    if "num_consts" in params:  # before JAX 0.11
        consts, carry = params["num_consts"], params["num_carry"]
    else:
        consts, carry, _ = map(len, params["ft_in"].unpack())
    split, jaxpr = consts + carry, params["jaxpr"]
    return control.scan(
        _body(run, jaxpr, *operands[:consts]),
        operands[consts:split],
        operands[split:],
        _types(jaxpr)[split:],
        _dense(run, eqn),
        **{name: params[name] for name in ("length", "reverse", "unroll")},
    )


def _while(run: Interpreter, eqn: Equation, *operands: Any) -> list[Any]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    test = _body(run, eqn.params["cond_jaxpr"], *operands[:first])
    body = _body(run, eqn.params["body_jaxpr"], *operands[first:second])
    return control.while_loop(test, body, operands[second:], _dense(run, eqn))


def _cond(run: Interpreter, eqn: Equation, index: Any, *operands: Any) -> list[Any]:
    branches = [_body(run, jaxpr) for jaxpr in eqn.params["branches"]]
    return control.switch(index, branches, operands, _dense(run, eqn))


def _shard_map(run: Interpreter, eqn: Equation, *operands: Any) -> list[Any]:
    params = eqn.params
    return control.shard_map(
        _body(run, params["jaxpr"]),
        operands,
        params["in_specs"],
        _types(params["jaxpr"]),
        _dense(run, eqn),
        mesh=params["mesh"],
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )


def _custom_derivative(run: Interpreter, eqn: Equation, *operands: Any) -> list[Any]:
    jaxpr, forward = eqn.params["call_jaxpr"], eqn.primitive.name == "custom_jvp_call"
    if _source_file(jaxpr) == autodiff.__file__:
        return run.evaluate(jaxpr, *operands)  # our own matmul, which brings its rule along
    operands, dense = tuple(map(control.settled, operands)), _dense(run, eqn)

    def body(*values: Any) -> list[Any]:
        reason = "a function with its own derivative returns it"
        return [dense(y, reason) if is_view(y) else y for y in run.evaluate(jaxpr, *values)]

    original, call = functools.partial(bind, eqn), run.but(rule="jvp" if forward else "vjp").call
    if not any(is_view(value) and isinstance(value.weight, Probe) for value in operands):
        with_rule = control.with_own_jvp if forward else control.with_own_vjp
        return with_rule(body, original, operands, call)
    if run.rule is None:  # a rule may call its own function
        floats = (
            (i, value)
            for i, value in enumerate(operands)
            if i >= eqn.params["num_consts"] and not is_view(value)
            if jnp.issubdtype(jax.typeof(value).dtype, jnp.floating)
        )
        derivative = control.push_forward if forward else control.there_and_back
        with contextlib.suppress(NotImplementedError):  # as a kernel for inference says it has none
            call(derivative, original, operands, dict(floats))
    return body(*operands)


_RULES: dict[str, Callable[..., list[Any]]] = {
    "dot_general": _dot_general,
    "ragged_dot_general": _ragged_dot,
    "custom_vmap_call": _custom_vmap,
    "kernel_or_twin": _twin,
    "jit": _jit,
    "closed_call": _call,
    "eval_jaxpr": _call,
    "device_put": _each,
    "optimization_barrier": _each,
    "remat2": _remat,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
}
