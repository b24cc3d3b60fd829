"""What XLA can emit inside one CPU kernel, and rewrites for what it cannot or does slowly.

A user's own `jax.jit` takes none of our compiler's options. So the operations that XLA would hand
to a library, or split into scalar loops, are written in forms that it leaves alone.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

_ALWAYS = """
    abs acos add add_any and argmax argmin asin atan atan2 bitcast_convert_type broadcast_in_dim
    cbrt ceil checkpoint clamp closed_call clz concatenate cond convert_element_type copy copy_p cos
    cosh cumlogsumexp cummax cummin cumprod cumsum custom_jvp_call custom_vjp_call digamma div
    dot_general dynamic_slice dynamic_update_slice empty empty2 eq eq_to erf erf_inv erfc exp exp2
    expm1 floor fma fmuladd gather ge gt integer_pow iota is_finite jit le le_to lgamma log log1p
    log2 logistic lt lt_to max min mul name ne neg nextafter not one_minus_square
    optimization_barrier or pad polynomial population_count pow random_bits random_fold_in
    random_gamma random_seed random_split random_unwrap random_wrap reduce reduce_and reduce_max
    reduce_min reduce_or reduce_precision reduce_prod reduce_sum
    rem remat2 reshape rev round rsqrt scan select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square squeeze stack
    stop_gradient sub tan tanh threefry2x32 tile transpose unstack while xor
"""
_LATELY = """
    reduce_window_max reduce_window_min reduce_window_sum scatter scatter-add scatter-max
    scatter-min scatter-mul scatter-sub sort top_k
"""
# From this release on, a kernel may sort, scatter and call libraries, but is slow with a vector
# times a matrix.
_IS_LATE = jax.__version_info__ >= (0, 12, 1)
_EMITTABLE = frozenset((_ALWAYS + _LATELY * _IS_LATE).split())
LARGEST_PRODUCT = 2**20  # multiplications, past which a library outruns a kernel
_LONGEST_PLAIN_SUM = 32  # XLA splits a longer axis into scalar loops
_LARGEST_PLAIN_SUM = 2048  # and hands more entries than these to a library


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def expanded(jaxpr: Jaxpr) -> Jaxpr:
    """Spells out what JAX 0.12 keeps as one opaque operation, such as `einsum`."""

    def form(eqn: JaxprEqn) -> tuple[Any, ...] | None:
        is_opaque = eqn.primitive.name == "call_hi_primitive" and "_prim" in eqn.params
        return (_expansion, eqn.params["_prim"]) if is_opaque else None

    return replaced(jaxpr, form) if _IS_LATE else jaxpr


def _expansion(operation: Any, *arrays: Array) -> Any:
    return jax.tree.leaves(operation.expand(*jax.tree.unflatten(operation.in_tree, arrays)))


def obstacles(jaxpr: Jaxpr) -> set[str]:
    """Names the operations that keep a program from being one kernel."""
    found = set()
    for eqn in _equations(jaxpr):
        if (name := eqn.primitive.name) not in _EMITTABLE:
            found.add(name)
        elif name == "dot_general" and not _IS_LATE and multiplications(eqn) > LARGEST_PRODUCT:
            found.add("a product of large matrices")
    return found


def multiplications(product: JaxprEqn) -> int:
    left, result = (var.aval for var in (product.invars[0], product.outvars[0]))
    summed = product.params["dimension_numbers"][0][0]
    return int(result.size * math.prod(left.shape[axis] for axis in summed))  # type: ignore[attr-defined]


def rewritten(jaxpr: Jaxpr, *, has_options: bool) -> Jaxpr:
    """Gives the same program in forms that suit a kernel, with or without our options."""
    return replaced(jaxpr, functools.partial(_other_form, has_options=has_options))


def replaced(jaxpr: Jaxpr, form_of: Callable[[JaxprEqn], tuple[Any, ...] | None]) -> Jaxpr:
    """Replaces each equation for which `form_of` gives a function and its settings."""
    done: dict[int, Any] = {}  # so that a function which is called often stays one function

    def rewrite(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(rewrite, value))
        if isinstance(value, Jaxpr) and id(value) not in done:
            done[id(value)] = value.replace(eqns=[of_equation(eqn) for eqn in value.eqns])
        elif isinstance(value, ClosedJaxpr) and id(value) not in done:
            done[id(value)] = value.replace(jaxpr=rewrite(value.jaxpr))
        return done.get(id(value), value)

    def of_equation(eqn: JaxprEqn) -> Any:
        if (form := form_of(eqn)) is not None:
            call = _call_of(form[0], tuple(var.aval for var in eqn.invars), *form[1:])
            return eqn.replace(primitive=call.primitive, params=call.params)
        if any(True for _ in jaxprs_in_params(eqn.params)):
            return eqn.replace(params={key: rewrite(own) for key, own in eqn.params.items()})
        return eqn

    result: Jaxpr = rewrite(jaxpr)
    return result


def _other_form(eqn: Any, has_options: bool) -> tuple[Any, ...] | None:
    """Gives the function that replaces an equation, and its settings."""
    name, params = eqn.primitive.name, eqn.params
    if name == "dot_general":
        has_vector = min(var.aval.ndim for var in eqn.invars) == 1
        # XLA makes a sum of two vectors' product, and would hand a long one to a library.
        is_long_sum = eqn.outvars[0].aval.ndim == 0 and multiplications(eqn) > _LARGEST_PLAIN_SUM
        if has_vector == _IS_LATE or is_long_sum:
            result = eqn.outvars[0].aval
            return _product, params["dimension_numbers"], result.shape, result.dtype
    if name in _REDUCTIONS and not has_options:
        shape, axes = eqn.invars[0].aval.shape, params["axes"]
        if math.prod(shape) > _LARGEST_PLAIN_SUM and not _IS_LATE:
            return _beside_another, name, axes
        if len(axes) == 1 and shape[axes[0]] % _LONGEST_PLAIN_SUM == 0:
            return _folded, name, axes[0]
    return None


@functools.lru_cache(4096)
def _call_of(function: Callable[..., Array], avals: tuple[Any, ...], *settings: Any) -> JaxprEqn:
    operands = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    call = jax.jit(lambda *arrays: function(*settings, *arrays))
    eqn: JaxprEqn = jax.make_jaxpr(lambda *arrays: call(*arrays))(*operands).eqns[0]
    return eqn


def _extreme(dtype: Any, end: str) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return {"min": -jnp.inf, "max": jnp.inf}[end]
    return end == "max" if dtype == jnp.bool_ else getattr(np.iinfo(dtype), end)


_REDUCTIONS: dict[str, tuple[Callable[[Array, Array], Array], Callable[[Any], Any]]] = {
    "reduce_sum": (lax.add, lambda dtype: 0),
    "reduce_prod": (lax.mul, lambda dtype: 1),
    "reduce_max": (lax.max, lambda dtype: _extreme(dtype, "min")),
    "reduce_min": (lax.min, lambda dtype: _extreme(dtype, "max")),
    "reduce_or": (lax.bitwise_or, lambda dtype: 0),
    "reduce_and": (lax.bitwise_and, lambda dtype: -1),
}


def _folded(name: str, axis: int, array: Array) -> Array:
    shape = (*array.shape[:axis], -1, _LONGEST_PLAIN_SUM, *array.shape[axis + 1 :])
    result: Array = getattr(lax, name)(array.reshape(shape), (axis, axis + 1))
    return result


def _beside_another(name: str, axes: tuple[int, ...], array: Array) -> Array:
    """Reduces an idle second array too, since XLA splits or hands over only reductions of one."""
    combine, start = _REDUCTIONS[name]
    arrays = (array, lax.full(array.shape, False))
    starts = (np.asarray(start(array.dtype)).astype(array.dtype), False)
    result, idle = lax.reduce(arrays, starts, lambda a, b: (combine(a[0], b[0]), a[1]), axes)
    return jnp.where(idle, starts[0], result)  # a result that nothing reads would be dropped


def as_matrices(numbers: Any, dtype: Any, left: Array, right: Array) -> tuple[Array, Array]:
    """Gives each factor of a product three axes: the summed, the batched and the kept."""

    def arranged(array: Array, summed: tuple[int, ...], batched: tuple[int, ...]) -> Array:
        kept = [axis for axis in range(array.ndim) if axis not in (*summed, *batched)]
        sizes = [math.prod(array.shape[axis] for axis in axes) for axes in (summed, batched, kept)]
        return array.astype(dtype).transpose(*summed, *batched, *kept).reshape(sizes)

    left, right = map(arranged, (left, right), *numbers)
    return left, right


def _product(numbers: Any, shape: tuple[int, ...], dtype: Any, left: Array, right: Array) -> Array:
    """Adds up multiples of the right matrix's rows, which every release of XLA vectorises."""
    left, right = as_matrices(numbers, dtype, left, right)

    def add(total: Array, factors: tuple[Array, Array]) -> tuple[Array, None]:
        return total + factors[0][:, :, None] * factors[1][:, None, :], None

    zero = jnp.zeros((*left.shape[1:], right.shape[2]), dtype)
    return lax.scan(add, zero, (left, right))[0].reshape(shape)
