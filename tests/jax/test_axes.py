"""The table of axes, against the real operations run whole and in loops over slices."""

import gc
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from axes_checks import (
    arrays_for,
    assert_labelled,
    assert_loops_agree,
    loops_around,
    numbers,
    with_nans,
)
from forced_slices import sliced_graph
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.extend.core import primitives
from jax.extend.random import threefry2x32_p

import lowtide
from lowtide.backends.jax import steps
from lowtide.backends.jax.capture.lowering import equation_for
from lowtide.backends.jax.capture.slices import _Kit
from lowtide.backends.jax.jaxpr.equations import evaluate
from lowtide.backends.jax.kernels import axes, table
from lowtide.runtime.slices import Window

CASES = {}
"""By the primitive's name and a variant: a function, its arguments, and the axes expected."""
INSTALLED = {each.name: each for each in gc.get_objects() if isinstance(each, core.Primitive)}


def case(name, fn, arguments, expected):
    assert name not in CASES
    if name.split()[0] in INSTALLED:
        CASES[name] = fn, arguments, expected


def integers(shape, low=0, high=5):
    return numbers(shape, "int32", low, high)


def flags(shape, share):
    return numbers(shape, low=0, high=1) < share


def pulled_back(fn, *shapes):
    """Return the gradient of a function for its last argument. It takes a cotangent after those."""

    def gradient(*arrays):
        *others, last, cotangent = arrays
        return jax.vjp(partial(fn, *others), last)[1](cotangent)

    return gradient, [*shapes, jax.eval_shape(fn, *arrays_for(shapes)).shape]


def _elementwise_cases():
    wide, small = (1, 5), (3, 5)
    kinds = {
        "abs asinh atan bessel_i0e bessel_i1e cbrt ceil cos cosh cospi erf erfc exp exp2 exp2m1 "
        "expm1 floor is_finite logistic neg one_minus_square round sign sin sinh sinpi square tan "
        "tanh": [wide],
        "acos asin atanh erf_inv": [numbers(wide, low=-0.9, high=0.9)],
        "acosh digamma lgamma log log1p log2 log2p1 rsqrt sqrt": [numbers(wide, low=1, high=4)],
        "conj imag real": [numbers(wide, "complex64")],
        "clz population_count": [integers(wide)],
        "add atan2 complex div eq ge gt le lt max min mul ne nextafter rem sub": [wide, small],
        "pow": [numbers(wide, low=1, high=3), small],
        "shift_left shift_right_arithmetic shift_right_logical": [integers(wide), integers(small)],
        "fma fmuladd": [small] * 3,
    }
    for names, arguments in kinds.items():
        shapes = [array.shape for array in arrays_for(arguments)]
        given = ",".join("ab" if shape == shapes[-1] else "_b" for shape in shapes)
        for name in filter(INSTALLED.__contains__, names.split()):
            case(name, getattr(lax, name, INSTALLED[name].bind), arguments, f"{given}->ab")
    for name in ("and", "or", "xor"):
        bitwise = getattr(lax, f"bitwise_{name}")
        case(name, bitwise, [flags(wide, 0.5), flags(small, 0.5)], "_b,ab->ab")
    case("not", lax.bitwise_not, [integers((5,))], "a->a")
    case("max broadcast", lax.max, [(3, 1, 12), (1, 5, 12)], "a_c,_bc->abc")
    case("mul literal", lambda x: x * 2.0, [(3, 6)], "ab->ab")
    case("mul by itself", lambda x: x * x, [numbers((5,), "bfloat16")], "a,a->a")
    case("add_any", primitives.add_jaxvals_p.bind, [(5,), (5,)], "a,a->a")
    case("clamp", lax.clamp, [(), (5,), (5,)], ",a,a->a")
    case("select_n", lax.select_n, [integers((5,), 0, 3), (5,), (5,), (5,)], "a,a,a,a->a")
    case("select_n all", lax.select, [flags((), 0.5), (5,), (5,)], ",a,a->a")
    for name, fn in {
        "convert_element_type": lambda x: x.astype("int8"),
        "convert_element_type float8": lambda x: x.astype("float8_e4m3fn"),
        "copy": jnp.copy,
        "integer_pow": lambda x: x**3,
        "name": lambda x: checkpoint_name(x, "kept"),
        "reduce_precision": partial(lax.reduce_precision, exponent_bits=5, mantissa_bits=2),
        "stop_gradient": lambda x: INSTALLED["stop_gradient"].bind(x),
    }.items():
        case(name, fn, [(5,)], "a->a")
    for variant, given, dtype, expected in (
        ("same", (3, 5), "int32", "ab->ab"),
        ("narrower", (3, 4), "uint8", "ab->ab_"),
        ("wider", numbers((5, 2), "int16"), "int32", "a_->a"),
    ):
        bitcast = partial(lax.bitcast_convert_type, new_dtype=dtype)
        case(f"bitcast_convert_type {variant}", bitcast, [given], expected)


def _reduction_cases():
    def reduced(name, *along):
        return lambda x: getattr(lax, name)(x, along)

    case("reduce_sum", reduced("reduce_sum", 0, 2), [(3, 12, 5)], "abc->b")
    for dtype in ("int8", "uint8", "float64", "complex64"):
        given = numbers((3, 7), dtype, 0, 100)
        case(f"reduce_sum {dtype}", reduced("reduce_sum", 1), [given], "ab->a")
    for name, low, high in (("reduce_max", -100, -1), ("reduce_min", 1, 100)):
        for dtype in ("float32", "bfloat16", "float8_e4m3fn", "int8", "int64"):
            case(f"{name} {dtype}", reduced(name, 0), [numbers((7, 3), dtype, low, high)], "ab->b")
        case(f"{name} uint32", reduced(name, 0), [numbers((7,), "uint32", 1, 9)], "a->")
        case(f"{name} bool", reduced(name, 1), [flags((12, 3), 0.5)], "ab->a")
        case(f"{name} complex", reduced(name, 1), [numbers((3, 5), "complex64")], "a_->a")
        case(f"{name} NaN", reduced(name, 1), [with_nans((5, 7))], "ab->a")
        case(f"{name} infinite", reduced(name, 0), [np.full(5, low * np.inf, "float32")], "a->")
    for name, share in (("reduce_and", 0.8), ("reduce_or", 0.2)):
        case(name, reduced(name, 1), [flags((12, 5), share)], "ab->a")
        case(f"{name} of bits", reduced(name, 1), [integers((3, 5))], "a_->a")
    case("reduce_xor", reduced("reduce_xor", 1), [flags((3, 5), 0.5)], "a_->a")
    case("reduce_prod", reduced("reduce_prod", 1), [(3, 4, 5)], "a_c->ac")
    for name in ("argmax", "argmin"):
        case(name, partial(getattr(jnp, name), axis=1), [(3, 4, 5)], "a_c->ac")
    for name in ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"):
        case(name, partial(getattr(lax, name), axis=1, reverse=True), [(3, 4, 5)], "a_c->a_c")
    case("top_k", partial(lax.top_k, k=2), [(3, 6, 5)], "ab_->ab_,ab_")
    case("top_k of all", partial(lax.top_k, k=3, axis=0), [(3, 5)], "_b->_b,_b")
    case("sort", lambda *xs: lax.sort(xs, 0), [integers((7, 6)), (7, 6)], "_b,_b->_b,_b")
    case("fft", jnp.fft.fft, [numbers((3, 4), "complex64")], None)


def _product_cases():
    def product(contracted, batch=((), ()), **options):
        return partial(lax.dot_general, dimension_numbers=(contracted, batch), **options)

    heads = product(((3,), (3,)), ((2, 0), (1, 0)))
    case("dot_general heads", heads, [(2, 3, 3, 5), (2, 3, 6, 5)], "bqhd,bhkd->hbqk")
    case("dot_general crossed", product(((0, 2), (1, 0))), [(3, 2, 3), (3, 3)], "imj,ji->m")
    plain = product(((1,), (0,)))
    case("dot_general with itself", lambda x: plain(x, x), [(5, 5)], "mk,kn->mn")
    for dtype in ("bfloat16", "float16", "float64", "int8", "complex64"):
        pair = [numbers((3, 7), dtype), numbers((7, 2), dtype)]
        case(f"dot_general {dtype}", plain, pair, "mk,kn->mn")
    case("dot_general bool", plain, [flags((3, 7), 0.4), flags((7, 5), 0.4)], "mk,kn->mn")
    wider = product(((0,), (0,)), preferred_element_type="float32")
    case("dot_general wider", wider, [numbers((7,), "bfloat16")] * 2, "k,k->")
    for dtype in ("float16", "bfloat16"):  # their own precision would lose most of the terms
        many = np.ones(5003, numbers((), dtype).dtype)
        case(f"dot_general of many {dtype}", product(((0,), (0,))), [many] * 2, "k,k->")

    def convolution(layout=("NHWC", "HWIO", "NHWC"), **options):
        options = {"window_strides": (1, 1), "padding": ((1, 0), (2, 1)), **options}
        return partial(lax.conv_general_dilated, dimension_numbers=layout, **options)

    name, image, kernel = "conv_general_dilated", (6, 4, 4, 3), (2, 2, 3, 5)
    dilated = convolution(window_strides=(2, 1), lhs_dilation=(1, 2), rhs_dilation=(2, 1))
    case(name, dilated, [image, kernel], "b__i,__io->b__o")
    first = convolution(("NCHW", "OIHW", "CHWN"))
    case(f"{name} NCHW", first, [(3, 3, 4, 4), (3, 3, 2, 2)], "bi__,oi__->o__b")
    grouped = convolution(feature_group_count=3)
    case(f"{name} grouped", grouped, [image, (2, 2, 1, 6)], "b___,____->b___")
    case(f"{name} by the kernel", *pulled_back(dilated, image, kernel), "b__i,b__o->__io")
    pointwise = convolution(padding="VALID", window_strides=(2, 1))
    case(f"{name} pointwise", pointwise, [image, (1, 1, 3, 5)], "b_wi,__io->b_wo")
    gradient = pulled_back(pointwise, image, (1, 1, 3, 5))
    case(f"{name} pointwise by the kernel", *gradient, "b_wi,b_wo->__io")
    case(f"{name} by the groups", convolution(batch_group_count=2), [image, (2, 2, 3, 4)], None)


def _window_cases():
    def pool(operation, start, **options):
        options = {"window_strides": (1, 2, 1, 1), "padding": "VALID", **options}
        return lambda x: lax.reduce_window(x, start, operation, (1, 2, 1, 1), **options)

    image, largest = (6, 4, 3, 5), pool(lax.max, -np.inf)
    case("reduce_window_max", largest, [image], "a_cd->a_cd")
    padded = pool(lax.min, np.inf, padding=((0, 0), (0, 0), (1, -1), (0, 0)))
    case("reduce_window_min", padded, [image], "a__d->a__d")
    dilated = pool(lax.add, 0.0, base_dilation=(1, 1, 1, 2), window_strides=(1, 1, 1, 2))
    case("reduce_window_sum", dilated, [image], "a_c_->a_c_")
    case("select_and_scatter_add", *pulled_back(largest, image), "a_cd,a_cd->a_cd")

    def tangent(x, t):
        return jax.jvp(largest, (x,), (t,))[1]

    case("select_and_gather_add", tangent, [image, image], "a_cd,a_cd->a_cd")


def _arrangement_cases():
    spread = partial(lax.broadcast_in_dim, shape=(6, 3, 5), broadcast_dimensions=(1, 2))
    case("broadcast_in_dim", spread, [(3, 1)], "b_->abc")
    case("broadcast_in_dim weak", lambda: jnp.full((3, 5), 2.0), [], "->ab")
    case("iota", lambda: lax.broadcasted_iota("int32", (3, 4, 6), 1), [], "->a_c")
    case("tile", lambda x: jnp.tile(x, (1, 12, 2)), [(5, 1, 3)], "a__->ab_")
    case("transpose", lambda x: x.transpose(2, 0, 1), [(3, 6, 5)], "abc->cab")
    case("reshape joins", lambda x: x.reshape(3, 20, 2), [(3, 4, 5, 2)], "a__d->a_d")
    case("reshape splits", lambda x: x.reshape(2, 3, 1, 5), [(6, 5)], "_b->___b")
    case("reshape regroups", lambda x: x.reshape(4, 6), [(6, 4)], "__->__")
    case("reshape transposes", lambda x: lax.reshape(x, (3, 3), (1, 0)), [(3, 3)], None)
    case("squeeze", lambda x: lax.squeeze(x, (1,)), [(6, 1, 5, 1)], "a_b_->ab_")
    case("concatenate", lambda *xs: lax.concatenate(xs, 1), [(3, 4, 6), (3, 5, 6)], "a_c,a_c->a_c")
    case("stack", lambda *xs: jnp.stack(xs, -2), [(2, 5), (2, 5)], "ab,ab->a_b")
    case("unstack", partial(jnp.unstack, axis=1), [(2, 2, 5)], "a_b->ab,ab")
    case("split", lambda x: lax.split(x, (1, 3), 1), [(3, 4, 6)], "a_c->a_c,a_c")
    case("rev", lambda x: lax.rev(x, (2, 0)), [(3, 6, 5)], "_b_->_b_")
    shifted = partial(lax.pad, padding_config=((0, 0, 0), (1, -1, 0), (0, 0, 1)))
    case("pad", shifted, [(6, 4, 3), ()], "a__,->a__")
    case("slice", lambda x: lax.slice(x, (0, 1, 0), (6, 4, 5), (1, 1, 2)), [(6, 4, 5)], "a__->a__")
    thin = partial(lax.pad, padding_config=((0, 0, 0), (1, 1, 0)))
    case("pad thin", thin, [(3, 17), ()], "a_,->a_ 1 1")
    case("pad thin literal", lambda x: thin(x, 7.0), [(3, 17)], "a_->a_ 1 1")
    case("slice thin", lambda x: lax.slice(x, (2, 0), (18, 3)), [(18, 3)], "_b->_b -2 0")
    case("slice unit", lambda x: lax.slice(x, (0, 0, 1), (1, 5, 3)), [(1, 5, 3)], "ab_->ab_")

    def taken(x, start):  # the start is clamped along the axes that are taken in full
        return lax.dynamic_slice(x, (start, start, start), (6, 2, 5))

    def updated(x, piece, start):
        return lax.dynamic_update_slice(x, piece, (start, start, start))

    case("dynamic_slice", taken, [(6, 4, 5), np.int32(1)], "a_c->a_c")
    case("dynamic_update_slice", updated, [(6, 4, 5), (6, 2, 5), np.int32(1)], "a_c,a_c->a_c")
    for mode in ("clip", "fill"):
        rows = partial(jnp.take, axis=1, mode=mode)
        case(f"gather {mode}", rows, [(3, 5, 2), integers((6, 3), -2, 9)], "___,ab_->_ab_")

        def along(indices, x, mode=mode):
            return jnp.take_along_axis(x, indices, 1, mode=mode)

        given = integers((6, 3, 5), -2, 9), (6, 4, 5)
        case(f"gather along {mode}", along, given, "a_c,abc_->abc")
        case(f"scatter-add along {mode}", *pulled_back(along, *given), "a_c,a_c_,a_c->a_c")

    for mode in ("clip", "fill", "promise_in_bounds"):

        def picked(rows, columns, x, mode=mode):
            return x.at[rows, columns].get(mode=mode)

        given = integers((3, 9), -9, 9), integers((3, 9), -2, 11), (6, 8)
        case(f"gather of points {mode}", picked, given, "ab,cd_->cd")
        case(f"scatter-add of points {mode}", *pulled_back(picked, *given), "ab,___,__->ab")

    def added(x, indices, rows):
        return x.at[indices].add(rows)

    given = (5, 4, 3), integers((5, 2), 0, 4), (5, 2, 3)
    case("scatter-add mapped", jax.vmap(added), given, "a__,a__,a__->a__")
    numbering = lax.ScatterDimensionNumbers((0,), (0,), (0,), (1,), (1,))
    crossed = partial(lax.scatter_add, dimension_numbers=numbering)
    given = (4, 5, 3), integers((2, 5, 1), 0, 4), (3, 2, 5)
    case("scatter-add crossed", crossed, given, "_a_,_a_,__a->_a_")


def _draw_cases():
    def bits(dtype="uint32", shape=(3, 6, 5), impl=None):
        return lambda seed: jax.random.bits(jax.random.key(seed, impl=impl), shape, dtype)

    seed = [np.int32(7)]
    for dtype in ("uint8", "uint16", "uint32", "uint64"):
        case(f"random_bits {dtype}", bits(dtype), seed, "->abc")
    for impl in ("rbg", "unsafe_rbg"):
        case(f"random_bits {impl}", bits(impl=impl), seed, None)
    case("random_bits mapped", jax.vmap(bits()), [integers((3,))], None)

    def older(seed):
        with jax.threefry_partitionable(False):
            return bits()(seed)

    case("random_bits not partitionable", older, seed, None)


_elementwise_cases()
_reduction_cases()
_product_cases()
_window_cases()
_arrangement_cases()
_draw_cases()


def traced(fn, arrays, name):
    """Return a function's equations and graph, and the index of the last use of a primitive."""
    trace = steps.trace(fn, steps.bind(tuple(arrays), {}))
    flat, graph = trace._flat, trace.sliceable().graph
    names = [flat.equations[op.source].source.primitive.name for op in graph.ops]
    return flat, graph, len(names) - 1 - names[::-1].index(name)


def precision_for(name):
    return jax.enable_x64() if name.endswith("64") and "complex" not in name else nullcontext()


def test_every_entry_has_a_case():
    entries = {*axes._RULES, *filter(table.is_element_by_element, table._KINDS)}
    tested = {name.split()[0] for name, (_, _, expected) in CASES.items() if expected}
    assert entries & set(INSTALLED) - {"polynomial"} == tested


@pytest.mark.parametrize("name", CASES)
def test_each_case_has_its_axes(name):
    fn, arguments, expected = CASES[name]
    with precision_for(name):
        _, graph, index = traced(fn, arrays_for(arguments), name.split()[0])
    assert_labelled(graph.ops[index], expected)


@pytest.mark.sample(every=6)
@pytest.mark.parametrize("name", [name for name, (_, _, expected) in CASES.items() if expected])
def test_slices_along_each_labelled_axis_give_the_whole_result(name):
    fn, arguments, _ = CASES[name]
    arrays = arrays_for(arguments)
    with precision_for(name):
        flat, graph, index = traced(fn, arrays, name.split()[0])
        op, loops = graph.ops[index], loops_around(graph, index)
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            forms = [equation_for(each, flat) for each in (op, *loops)]

        @jax.jit
        def results(*arrays):
            given = {**flat.constants, **dict(zip(flat.arguments, arrays, strict=True))}
            known = evaluate(flat.equations[: op.source], given)
            each = (evaluate([form], dict(known)) for form in forms)
            return [[made[value] for value in op.outputs] for made in each]

        assert_loops_agree(loops, results(*arrays), exact=op.kind == "random")


@pytest.mark.parametrize(
    "window",
    [
        Window(before=5, length=2**30 + 3, after=1, start=2**30, rows=3),
        Window(before=1, length=2**31 - 1, after=7, start=2**32 // 7 - 1, rows=3),
        Window(before=9, length=2**30 + 3, after=11, start=2**29, rows=2),
    ],
)
def test_a_draw_counts_positions_past_32_bits(window):
    before, length, after, start, rows = window
    key, shape = jax.random.key(3), (before, rows, after)
    flat, graph, index = traced(lambda key: jax.random.bits(key, (2,)), [key], "random_bits")
    found = _Kit(flat).draw(graph.ops[index], [key], shape, window)
    lines, steps, places = np.indices(shape, "uint64")
    positions = (lines * length + steps + start) * after + places
    assert positions.max() >= 2**32
    words = (positions >> 32).astype("uint32"), positions.astype("uint32")
    first, second = threefry2x32_p.bind(*jax.random.key_data(key), *words)
    np.testing.assert_array_equal(found, first ^ second)


def test_a_sliced_step_may_hold_keys_weak_types_and_float0(forced_slices):
    def loss(x, picks, key):
        noise = jax.vmap(lambda k: jax.random.uniform(k, (6,)))(jax.random.split(key, 12))
        weak = jnp.exp(jnp.full((12, 6), 0.5))
        return jnp.sum(jnp.sin(x[picks] * weak) * noise), (weak, weak.max(1), key)

    step = jax.grad(loss, (0, 1), has_aux=True, allow_int=True)
    given = numbers((5, 6), "bfloat16"), integers((12,)), jax.random.key(0)
    assert sliced_graph(steps.trace(step, steps.bind(given, {})).sliceable())
    found, expected = lowtide.function(step, "min")(*given), jax.jit(step)(*given)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    np.testing.assert_allclose(*(r[0][0].astype("float32") for r in (found, expected)), atol=0.05)
