"""The table of axes, against the real operations run whole and in loops over slices."""

import inspect
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from axes_checks import (
    arrays_for,
    assert_labelled,
    assert_loops_agree,
    loops_around,
    numbers,
    with_nans,
)
from helpers import assert_same

import lowtide
from lowtide.backends.tensorflow import devices, private
from lowtide.backends.tensorflow.capture.lowering import Argument, Context, lower
from lowtide.backends.tensorflow.emit.emitter import Emitter
from lowtide.backends.tensorflow.emit.slices import with_slices
from lowtide.backends.tensorflow.graphdef import nodes
from lowtide.backends.tensorflow.graphdef.functions import Assembler
from lowtide.backends.tensorflow.graphdef.shapes import Spec
from lowtide.backends.tensorflow.kernels import axes, rates, table

raw = tf.raw_ops
CASES = {}
"""By the operation's type and a variant: a function, its arguments, and the axes expected."""
ONLY = {}
"""For cases that only XLA can run on a CPU, True. For those that it cannot run, False."""


def case(name, fn, arguments, expected, xla=None):
    assert name not in CASES
    CASES[name] = fn, arguments, expected
    if xla is not None:
        ONLY[name] = xla


def node(op, *settings, **attributes):
    """Return a function that adds one operation. Its inputs are its arguments, then `settings`."""

    def add(*tensors):
        given = [*tensors, *map(tf.constant, settings)]
        function = getattr(raw, op)
        named = zip(inspect.signature(function).parameters, given, strict=False)
        return function(**dict(named), **attributes)

    return add


def internal(op, **attributes):
    """Return a function that adds one of Grappler's own operations."""
    values = {}
    for key, value in attributes.items():
        attribute = values[key] = tf.compat.v1.AttrValue()
        if key == "TArgs":
            attribute.list.type[:] = [tf.float32.as_datatype_enum] * value
        elif isinstance(value, list):
            (attribute.list.s if isinstance(value[0], bytes) else attribute.list.i)[:] = value
        else:
            setattr(attribute, {bool: "b", int: "i", bytes: "s"}[type(value)], value)
    values["T"] = nodes.attribute_type(tf.float32)
    graph = tf.compat.v1.get_default_graph
    return lambda *tensors: graph().create_op(op, list(tensors), name="fused", attrs=values).outputs


def integers(shape, low=0, high=5):
    return numbers(shape, "int32", low, high)


def flags(shape, share):
    return numbers(shape, low=0, high=1) < share


def _elementwise_cases():
    wide, small = (1, 5), (5,)
    kinds = {
        "Abs Asinh Atan Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor "
        "Identity Inv IsFinite IsInf IsNan LeakyRelu Neg OnesLike PreventGradient "
        "Reciprocal Relu Relu6 Rint Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Square "
        "StopGradient Tan Tanh ZerosLike": [small],
        "Acos Asin Atanh Erfinv": [numbers(small, low=-0.9, high=0.9)],
        "Acosh Digamma Lgamma Log Log1p Rsqrt Sqrt": [numbers(small, low=1, high=4)],
        "ComplexAbs Conj Imag Real": [numbers(small, "complex64")],
        "Invert": [integers(small)],
        "LogicalNot": [flags(small, 0.5)],
        "EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad "
        "SoftplusGrad SoftsignGrad SqrtGrad TanhGrad": [small, small],
        "Add AddV2 Atan2 Complex Div DivNoNan FloorDiv FloorMod Greater GreaterEqual Less "
        "LessEqual Maximum Minimum Mul MulNoNan RealDiv SquaredDifference Sub Xdivy": [wide, small],
        "Pow Xlog1py Xlogy": [numbers(wide, low=1, high=3), numbers(small, low=1, high=2)],
        "BitwiseAnd BitwiseOr BitwiseXor Equal LeftShift NotEqual RightShift": [
            integers(wide),
            integers(small),
        ],
        "LogicalAnd LogicalOr": [flags(wide, 0.5), flags(small, 0.6)],
    }
    for ops, arguments in kinds.items():
        given = ["ab"[-array.ndim :] for array in arrays_for(arguments)]
        for op in ops.split():
            case(op, node(op), arguments, f"{','.join(given)}->{given[0]}")
    case("Maximum broadcast", tf.maximum, [(3, 1, 12), (5, 12)], "a_c,bc->abc")
    case("Mul by itself", lambda x: x * x, [(5, 6)], "ab,ab->ab")
    case("Mul bfloat16", tf.multiply, [numbers((5, 1), "bfloat16")] * 2, "ab,ab->ab")
    case("AddV2 constant", lambda x: tf.add(x, [*range(5)]), [integers((3, 5))], "ab,b->ab")
    case("AddN", lambda *terms: tf.add_n(terms), [small] * 3, "a,a,a->a")
    case("Cast", partial(tf.cast, dtype=tf.int8), [(5, 6)], "ab->ab")
    case("ClipByValue", node("ClipByValue", -1.0, 1.0), [small], "a,,->a")
    case("EnsureShape", lambda x: tf.ensure_shape(x, (5, 6)), [(5, 6)], "ab->ab")
    for op in ("DebugGradientIdentity", "GuaranteeConst"):
        case(op, node(op), [small], "a->a", xla=False)
    case("CheckNumerics", node("CheckNumerics", message=""), [small], "a->a")
    case("CheckNumericsV2", node("CheckNumericsV2", message=""), [small], "a->a", xla=False)
    for op in ("_MklFusedMish", "_MklSwish"):
        case(op, internal(op), [small], "a->a", xla=False)
    composition = internal("_UnaryOpsComposition", op_names=[b"Tanh", b"Relu"])
    case("_UnaryOpsComposition", composition, [small], "a->a", xla=False)
    case("SelectV2", tf.where, [flags((5, 1), 0.5), (6,), ()], "a_,b,->ab")
    case("Select", node("Select"), [flags((3, 5), 0.5), (3, 5), (3, 5)], "ab,ab,ab->ab")
    case("Select rows", node("Select"), [flags((5,), 0.5), (5, 5), (5, 5)], "a,ab,ab->ab")
    case("Select all", node("Select"), [flags((), 0.5), (3, 5), (3, 5)], ",ab,ab->ab")
    case("Bitcast", partial(tf.bitcast, type=tf.int32), [(3, 5)], "ab->ab")
    case("Bitcast narrower", partial(tf.bitcast, type=tf.uint8), [(3, 4)], "ab->ab_")
    case("Bitcast wider", partial(tf.bitcast, type=tf.int64), [integers((5, 2))], "a_->a")
    for layout, channel, others in (("NHWC", "c", "abc"), ("NCHW", "b", "abc")):
        add, gradient = (node(op, data_format=layout) for op in ("BiasAdd", "BiasAddGrad"))
        case(f"BiasAdd {layout}", add, [(3, 6, 6), (6,)], f"{others},{channel}->{others}")
        case(f"BiasAddGrad {layout}", gradient, [(3, 6, 6)], f"{others}->{channel}")


def _reduction_cases():
    case("Sum", node("Sum", (0, -1)), [(3, 12, 5)], "abc->b")
    case("Sum of nothing", node("Sum", np.zeros(0, "int32")), [(3, 5)], "ab->ab")
    case("Mean", node("Mean", 1, keep_dims=True), [(3, 12, 5)], "abc->a_c")
    for dtype in ("int8", "uint8", "int64", "float16", "bfloat16", "float64", "complex64"):
        case(f"Sum {dtype}", node("Sum", 1), [numbers((3, 7), dtype, 0, 100)], "ab->a")
    for dtype in ("float16", "bfloat16"):  # their own precision would lose most of the terms
        many = np.ones(5003, numbers((), dtype).dtype)
        case(f"Sum of many {dtype}", node("Sum", 0), [many], "a->")
        case(f"Mean {dtype}", node("Mean", 0), [numbers((601,), dtype, 1, 2)], "a->")
    case("Mean int32", node("Mean", 1), [integers((3, 7))], "a_->a")
    case("Mean complex64", node("Mean", 1), [numbers((3, 7), "complex64")], "a_->a")
    for op, low, high in (("Max", -100, -1), ("Min", 1, 100)):
        for dtype in ("float32", "bfloat16", "int8", "int64"):
            case(f"{op} {dtype}", node(op, 0), [numbers((7, 3), dtype, low, high)], "ab->b")
        case(f"{op} uint64", node(op, 0), [numbers((7,), "uint64", 1, 9)], "a->")
        case(f"{op} NaN", node(op, 1), [with_nans((5, 7))], "ab->a")
        case(f"{op} infinite", node(op, 0), [np.full(5, low * np.inf, "float32")], "a->")
    case("All", node("All", 1), [flags((12, 5), 0.8)], "ab->a")
    case("Any", node("Any", 1), [flags((12, 5), 0.2)], "ab->a")
    for op in ("ArgMax", "ArgMin", "EuclideanNorm", "Prod"):
        case(op, node(op, -2), [(3, 4, 5)], "a_c->ac", xla=False if "Norm" in op else None)
    for op in ("LogSoftmax", "Softmax"):
        case(op, node(op), [(3, 6, 5)], "ab_->ab_")
    entropy = node("SoftmaxCrossEntropyWithLogits")
    case("SoftmaxCrossEntropyWithLogits", entropy, [(6, 5), (6, 5)], "a_,a_->a,a_")
    case("SoftmaxCrossEntropyWithLogits one label", entropy, [(6, 5), (1, 5)], "a_,__->a,a_")
    sparse = "SparseSoftmaxCrossEntropyWithLogits"
    case(sparse, node(sparse), [(6, 5), integers((6,))], "a_,a->a,a_")
    case("InTopKV2", node("InTopKV2", 2), [(6, 5), integers((6,))], "a_,a->a")
    case("TopKV2", node("TopKV2", 2), [(3, 6, 5)], "ab_->ab_,ab_")
    for op in ("Cumprod", "Cumsum"):
        case(op, node(op, -2, reverse=True, exclusive=True), [(3, 4, 5)], "a_c->a_c")
    case("Cumsum along any axis", node("Cumsum"), [(3, 4), np.int32(1)], None)


def _product_cases():
    case("MatMul", tf.matmul, [(6, 6), (6, 6)], "mk,kn->mn")
    case("MatMul left", node("MatMul", transpose_a=True), [(5, 3), (5, 6)], "km,kn->mn")
    case("MatMul right", node("MatMul", transpose_b=True), [(3, 5), (6, 5)], "mk,nk->mn")
    case("MatMul with itself", lambda x: tf.matmul(x, x), [(5, 5)], "mk,kn->mn")
    for dtype in ("bfloat16", "float16", "float64", "int32"):
        pair = [numbers((3, 7), dtype), numbers((7, 2), dtype)]
        case(f"MatMul {dtype}", node("MatMul"), pair, "mk,kn->mn")
    pair = [numbers((2, 5, 3), "complex64"), numbers((2, 3, 5), "complex64")]
    case("BatchMatMul", node("BatchMatMul", adj_x=True, adj_y=True), pair, "akm,ank->amn")
    case("BatchMatMulV2", tf.matmul, [(2, 1, 3, 5), (6, 5, 2)], "a_mk,bkn->abmn")
    case(
        "BatchMatMulV3", node("BatchMatMulV3", Tout=tf.float32), [(3, 5), (3, 5, 2)], "mk,akn->amn"
    )
    for variant, equation, shapes, expected in (
        ("heads", "...qhd,...khd->...hqk", [(2, 3, 2, 5), (2, 6, 2, 5)], "bqhd,bkhd->bhqk"),
        ("broadcast", "...k,...k->...", [(3, 1, 5), (2, 5)], "a_k,bk->ab"),
        ("sums", "ab,cd->da", [(3, 5), (2, 3)], "ab,cd->da"),
        ("diagonal", "bii->ib", [(5, 3, 3)], "b__->_b"),
        ("trace", "iib,ic->cb", [(3, 3, 5), (3, 2)], "__b,_c->cb"),
    ):
        fn = partial(lambda equation, *given: raw.Einsum(inputs=given, equation=equation), equation)
        case(f"Einsum {variant}", fn, shapes, expected)
    fused = partial(internal, "_FusedMatMul", num_args=1, fused_ops=[b"BiasAdd", b"Relu"])
    case("_FusedMatMul", fused(), [(6, 6), (6, 6), (6,)], "m_,_n,n->mn", xla=False)
    right = fused(transpose_b=True)
    case("_FusedMatMul right", right, [(5, 3), (6, 3), (6,)], "m_,n_,n->mn", xla=False)


def _arrangement_cases():
    case("Transpose", node("Transpose", (2, 0, 1)), [(3, 6, 5)], "abc->cab")
    case("Reshape joins", node("Reshape", (3, 20, -1)), [(3, 4, 5, 2)], "a__d->a_d")
    case("Reshape splits", node("Reshape", (2, 3, 1, 5)), [(6, 5)], "_b->___b")
    case("Reshape regroups", node("Reshape", (4, 6)), [(6, 4)], "__->__")
    case("ExpandDims", node("ExpandDims", -2), [(3, 6)], "ab->a_b")
    case("Squeeze", tf.squeeze, [(3, 1, 5)], "a_b->ab")
    case("Squeeze named", partial(tf.squeeze, axis=-1), [(1, 5, 1)], "_a_->_a")
    case("BroadcastTo", node("BroadcastTo", (6, 3, 5)), [(3, 1)], "b_->abc")
    case("BroadcastTo int64", node("BroadcastTo", np.array([5, 5])), [(5,)], "b->ab")
    case("Tile", node("Tile", (1, 12, 2)), [(5, 1, 3)], "a__->ab_")
    case("Fill", lambda value: tf.fill((6, 5), value), [()], "->ab")
    case("ConcatV2", lambda *xs: tf.concat(xs, -2), [(3, 4, 6), (3, 5, 6)], "a_c,a_c->a_c")
    case("Pack", lambda *xs: tf.stack(xs), [(2, 5), (2, 5)], "ab,ab->_ab")
    case("Pack last", lambda *xs: tf.stack(xs, -1), [(2, 5), (2, 5)], "ab,ab->ab_")
    case("Unpack", partial(tf.unstack, axis=-3), [(2, 2, 5)], "_ab->ab,ab")
    case("Unpack inner", partial(tf.unstack, axis=-2), [(6, 2, 5)], "a_b->ab,ab")
    case("ReverseV2", node("ReverseV2", (-1, 0)), [(3, 6, 5)], "_b_->_b_")
    case("Roll", node("Roll", 2, -1), [(6, 5)], "a_->a_")
    paddings = (0, 0), (1, 2), (0, 0)
    case("Pad", node("Pad", paddings), [(3, 4, 6)], "a_c->a_c")
    case("PadV2", node("PadV2", paddings, 7.0), [(3, 4, 6)], "a_c->a_c")
    case("MirrorPad", node("MirrorPad", paddings, mode="REFLECT"), [(3, 4, 6)], "a_c->a_c")
    case("Slice", node("Slice", (0, 1, 0), (5, -1, -1)), [(5, 4, 6)], "a_c->a_c")
    case("Split", lambda x: tf.split(x, 2, -2), [(3, 4, 6)], ",a_c->a_c,a_c")
    case("Split in one", lambda x: tf.split(x, 1, 1), [(3, 5)], ",ab->ab")
    case("SplitV", lambda x: tf.split(x, (1, -1), 1), [(3, 4, 6)], "a_c->a_c,a_c")
    case("SplitV with nothing", lambda x: tf.split(x, (4, 0), 1), [(3, 4)], "a_->a_,a_")
    case("SplitV in one", node("SplitV", (5,), 1, num_split=1), [(3, 5)], "a_->a_")
    case("OneHot", partial(tf.one_hot, depth=5), [integers((5, 5))], "ab->ab_")
    case("OneHot first", partial(tf.one_hot, depth=5, axis=0), [integers((5, 5))], "ab->_ab")
    case("OneHot inner", partial(tf.one_hot, depth=5, axis=1), [integers((5, 5))], "ab->a_b")
    for variant, shapes, axis, batch, expected in (
        ("rows", [(5, 6), (3, 5)], 0, 0, "_c,ab->abc"),
        ("inner", [(3, 5, 2), (6,)], -2, 0, "a_c,b->abc"),
        ("one", [(3, 5, 2), ()], 1, 0, "a_c,->ac"),
        ("batched", [(3, 2, 5, 2), (3, 5)], 2, 1, "ab_d,ac->abcd"),
        ("batched from the end", [(3, 5), (3, 5)], 1, -1, "a_,ab->ab"),
    ):
        gather = node("GatherV2", axis, batch_dims=batch)
        case(f"GatherV2 {variant}", gather, [shapes[0], integers(shapes[1])], expected)
    case("GatherV2 constant", node("GatherV2", (4, 0, 2, 2, 1), 0), [(5, 3)], "_b,a->ab")


def _position_cases():
    for widths in ((-1, 0), (0, -1), (1, 2)):
        band = node("MatrixBandPart", *widths)
        case(f"MatrixBandPart {widths}", band, [(3, 6, 8)], "abc->abc")
    case("MatrixBandPart bool", node("MatrixBandPart", -1, 0), [flags((5, 6), 0.8)], "ab->ab")
    case("MatrixDiagV3", partial(tf.linalg.diag, padding_value=7.0), [(3, 6)], "ab->abc")
    case("MatrixDiagV3 upper", partial(tf.linalg.diag, k=1), [(3, 6)], None)
    case("MatrixDiagPartV3", tf.linalg.diag_part, [(3, 6, 6)], "abc->ab")
    case("MatrixDiagPartV3 wide", tf.linalg.diag_part, [(5, 6)], None)
    points = integers((3, 9, 2), 0, 6)
    case("GatherNd", tf.gather_nd, [with_nans((6, 8)), points], "ab->__")
    case("GatherNd of rows", tf.gather_nd, [(6, 8, 2), points], None)
    case("ScatterNd", node("ScatterNd", (6, 8)), [points, (3, 9)], "->ab")
    case("ScatterNd of rows", node("ScatterNd", (6, 8, 2)), [points, (3, 9, 2)], None)
    sums = node("UnsortedSegmentSum", 12)
    case("UnsortedSegmentSum", sums, [(3, 9), integers((3, 9), -2, 12)], "->a")
    case("UnsortedSegmentSum of rows", sums, [(9, 2), integers((9,))], None)
    case("Pad thin", node("Pad", ((0, 0), (1, 1))), [(3, 17)], "a_->a_ 1 1")
    case("Slice thin", node("Slice", (2, 0), (-1, -1)), [(18, 3)], "_b->_b -2 0")


STRIDED = {
    "bounds": (np.s_[0:5, 1:, -9:99], "a_c->a_c"),
    "steps": (np.s_[:, ::2], "a_c->a_c"),
    "reversed": (np.s_[::-1, :, ::-1], "_b_->_b_"),
    "dropped": (np.s_[:, -1], "a_c->ac"),
    "new axes": (np.s_[None, :, None, 1:3], "a_c->_a__c"),
    "ellipsis": (np.s_[..., None, :-1], "ab_->ab__"),
    "all but the last": (np.s_[..., :-1], "ab_->ab_ 0 -1"),
    "all but the first": (np.s_[:, :, -8:], "ab_->ab_ -1 0"),
    "empty ellipsis": (np.s_[2, ..., :, ::-1], "_b_->b_"),
}


def _strided_cases(variant, where, expected, shape=(5, 5, 9)):
    def gradient(x, cotangent):
        return tf.gradients(x[where], x, cotangent)

    case(f"StridedSlice {variant}", lambda x: x[where], [shape], expected)
    labels, *border = expected.split()
    whole, part = labels.split("->")
    undone = " ".join([f"_,_,_,_,{part}->{whole}", *(str(-int(rows)) for rows in border)])
    case(f"StridedSliceGrad {variant}", gradient, [shape, np.zeros(shape)[where].shape], undone)


for _variant, _facts in STRIDED.items():
    _strided_cases(_variant, *_facts)


def _image_cases():
    def convolution(names, variant, image, kernel, result, xla=None, letters="b", **attributes):
        forward, by_input, by_filter = names
        rank = len(image)
        batch, whole = letters.ljust(rank, "_"), "_" * rank
        attributes = {"strides": [1] * rank, "padding": "SAME", **attributes}

        def input_gradient(w, g):
            return node(by_input, **attributes)(tf.constant(image), w, g)

        def filter_gradient(x, g):
            return node(by_filter, **attributes)(x, tf.constant(kernel), g)

        for op, fn, shapes, expected in (
            (forward, node(forward, **attributes), [image, kernel], f"{batch}->{batch}"),
            (by_input, input_gradient, [kernel, result], f"_,{whole},{batch}->{batch}"),
            (by_filter, filter_gradient, [image, result], f"{batch},_,{batch}->{whole}"),
        ):
            case(f"{op} {variant}", fn, shapes, expected, xla)

    flat = "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"
    image, kernel = (6, 4, 4, 2), (3, 3, 2, 4)
    convolution(flat, "strided", image, kernel, (6, 2, 2, 4), strides=[1, 2, 2, 1])
    convolution(flat, "dilated", image, kernel, (6, 4, 4, 4), True, dilations=[1, 2, 2, 1])
    convolution(flat, "grouped", image, (3, 3, 1, 4), (6, 4, 4, 4), True)
    convolution(flat, "NCHW", (5, 2, 4, 4), kernel, (5, 4, 4, 4), True, data_format="NCHW")
    convolution(flat, "pointwise", (2, 5, 6, 2), (1, 1, 2, 4), (2, 5, 6, 4), letters="bhw")
    first = {"data_format": "NCHW", "strides": [1, 1, 2, 1], "letters": "b__w"}
    convolution(flat, "pointwise NCHW", (2, 2, 4, 6), (1, 1, 2, 4), (2, 4, 2, 6), True, **first)
    explicit = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 2, 1, 0, 0]}
    convolution(flat, "padded", (5, 4, 4, 2), kernel, (5, 3, 5, 4), **explicit)
    depthwise = [f"DepthwiseConv2dNative{end}" for end in ("", "BackpropInput", "BackpropFilter")]
    convolution(depthwise, "doubling", image, (3, 3, 2, 2), (6, 4, 4, 4))
    deep = "Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"
    convolution(deep, "same", (5, 3, 3, 3, 2), (2, 2, 2, 2, 3), (5, 3, 3, 3, 3))
    steps = {"strides": [1, 1, 1, 1], "padding": b"SAME", "num_host_args": 0}
    fused = partial(internal, "_FusedConv2D", **steps)
    biased = fused(num_args=1, TArgs=1, fused_ops=[b"BiasAdd", b"Relu"])
    case("_FusedConv2D", biased, [image, kernel, (4,)], "b___->b___", xla=False)
    residual = fused(num_args=2, TArgs=2, fused_ops=[b"BiasAdd", b"Add"])
    case("_FusedConv2D residual", residual, [image, kernel, (4,), (6, 4, 4, 4)], None, xla=False)

    for suffix, rank in (("", 4), ("3D", 5)):
        window = [1, *[2] * (rank - 2), 1]
        pool = partial(node, ksize=window, strides=window, padding="VALID")
        given, made, batch = (
            (6, *[4] * (rank - 2), 2),
            (6, *[2] * (rank - 2), 2),
            "b".ljust(rank, "_"),
        )
        for op in (f"AvgPool{suffix}", f"MaxPool{suffix}"):
            case(op, pool(op), [given], f"{batch}->{batch}")

        def of_mean(g, op=f"AvgPool{suffix}Grad", pool=pool, given=given):
            return pool(op)(tf.constant(given), g)

        def of_maximum(x, g, op=f"MaxPool{suffix}", pool=pool):
            return pool(f"{op}Grad")(x, pool(op)(x), g)

        case(f"AvgPool{suffix}Grad", of_mean, [made], f"_,{batch}->{batch}")
        case(f"MaxPool{suffix}Grad", of_maximum, [given, made], f"{batch},{batch},{batch}->{batch}")
    across = node("MaxPool", ksize=[2, 1, 1, 1], strides=[1] * 4, padding="SAME")
    case("MaxPool across the batch", across, [image], None)
    patches = {"ksizes": [1, 2, 2, 1], "strides": [1] * 4, "rates": [1] * 4, "padding": "SAME"}
    for op, fn in {
        "DepthToSpace": node("DepthToSpace", block_size=2),
        "ExtractImagePatches": node("ExtractImagePatches", **patches),
        "LRN": node("LRN"),
        "ResizeBilinear": node("ResizeBilinear", (3, 6), half_pixel_centers=True),
        "ResizeNearestNeighbor": node("ResizeNearestNeighbor", (3, 6), half_pixel_centers=True),
        "SpaceToDepth": node("SpaceToDepth", block_size=2),
    }.items():
        case(op, fn, [(5, 4, 4, 4)], "b___->b___")
    nearest = node("ResizeNearestNeighborGrad", (2, 2))
    case("ResizeNearestNeighborGrad", nearest, [image], "b___->b___", xla=False)
    bilinear = node("ResizeBilinearGrad", align_corners=True)
    case("ResizeBilinearGrad", bilinear, [image, (6, 2, 2, 2)], "b___,b___->b___")


def _draw_cases():
    philox, threefry, automatic = 1, 2, 3
    key, most = np.array([0x9E3779B97F4A7C15], "uint64"), 2**64 - 1

    def draw(variant, shape, dtype="float32", counter=(5, 7), algorithm=philox, xla=None):
        op = "StatelessRandomNormalV2" if variant == "normal" else "StatelessRandomUniformV2"

        def fn(key, counter):
            return node(op, algorithm, dtype=dtype)(tf.constant(shape), key, counter)

        expected = None if variant in ("threefry", "normal") else f"->{'abc'[: len(shape)]}"
        case(f"{op} {variant}", fn, [key, np.array(counter, "uint64")], expected, xla)

    for dtype in ("float32", "float64", "float16", "bfloat16"):
        draw(f"{dtype} unaligned", (3, 6, 5), dtype)
        draw(f"{dtype} aligned", (5, 16), dtype, algorithm=automatic)
    draw("carry", (7, 9), counter=(most - 6, 3))
    draw("carry past the sign", (7, 9), counter=(2**63 - 6, 3))
    draw("carry past a word", (7, 9), counter=(2**32 - 6, most))
    draw("wrap", (7, 9), counter=(most - 6, most), algorithm=automatic)
    draw("large", (3, 20011))
    draw("threefry", (7, 9), algorithm=threefry, xla=True)
    draw("normal", (3, 6, 5))


_elementwise_cases()
_reduction_cases()
_product_cases()
_arrangement_cases()
_position_cases()
_image_cases()
_draw_cases()


def lowered_as_traced(fn, arrays, defaults=True):
    """Lower a function without Grappler, which would replace some operations with others."""
    concrete = tf.function(lambda *given: fn(*given), autograph=False).get_concrete_function(
        *arrays
    )
    graph_def = concrete.graph.as_graph_def(add_shapes=True)
    for proto in graph_def.node if not defaults else ():
        for each in private.op_definition(proto.op).attr:
            is_for_edges = each.type == "type" or each.name.startswith("num_")
            if not is_for_edges and proto.attr.get(each.name) == each.default_value:
                del proto.attr[each.name]
    results = [nodes.parse_port(tensor.name) for tensor in concrete.outputs]
    body = nodes.graph_body(graph_def, [tensor.op.name for tensor in concrete.inputs], results)
    specs = [Spec(t.dtype.as_datatype_enum, tuple(t.shape)) for t in arrays]
    device = devices.current()
    context = Context(device, rates.typical_rates(device), {})
    return lower(body, [Argument(spec, is_exact=True) for spec in specs], {}, context)


def index_of(lowered, op):
    return [each.op for each in lowered.body.nodes].index(op)


def assert_slices_agree(lowered, index, arrays, xla):
    graph, library = lowered.graph, {}
    loops = loops_around(graph, index)
    lowered = with_slices(lowered, replace(graph, ops=(*graph.ops, *loops)), library, xla)
    assembler = Assembler(library)
    emitter, outputs = Emitter(lowered, assembler, None), graph.ops[index].outputs
    emitter.take(lowered.arguments)
    for place in (*range(index + 1), *range(len(graph.ops), len(lowered.graph.ops))):
        emitter.run(place)
        emitter.give(outputs if place >= index else ())
    function = assembler.finish_compiled()[0] if xla else assembler.finish(0, optimize=False)
    made = [tensor.numpy() for tensor in function(arrays)]
    results = [made[first : first + len(outputs)] for first in range(0, len(made), len(outputs))]
    assert_loops_agree(loops, results, exact=graph.ops[index].kind == "random")


def test_every_entry_has_a_case():
    entries = {op for op in (*table._KINDS, *axes._RULES) if axes.has_entry(op)}
    tested = {name.split()[0] for name, (_, _, expected) in CASES.items() if expected}
    assert entries == tested


def test_each_case_has_its_axes_whether_or_not_default_attributes_are_written():
    for name, (fn, arguments, expected) in CASES.items():
        arrays = list(map(tf.constant, arrays_for(arguments)))
        for defaults in (True, False):
            lowered = lowered_as_traced(fn, arrays, defaults)
            try:
                assert_labelled(lowered.graph.ops[index_of(lowered, name.split()[0])], expected)
            except AssertionError as error:
                raise AssertionError(name) from error


@pytest.mark.sample(every=15)
@pytest.mark.parametrize(
    ("name", "xla"),
    [
        (name, xla)
        for xla in (False, True)
        for name, (_, _, expected) in CASES.items()
        if expected and ONLY.get(name, xla) == xla
    ],
)
def test_slices_along_each_labelled_axis_give_the_whole_result(name, xla):
    fn, arguments, _ = CASES[name]
    arrays = list(map(tf.constant, arrays_for(arguments)))
    lowered = lowered_as_traced(fn, arrays, defaults=False)
    assert_slices_agree(lowered, index_of(lowered, name.split()[0]), arrays, xla)


def test_a_setting_that_is_a_reshaped_constant_keeps_its_new_shape():
    def gathered(x):
        return tf.gather(x, tf.reshape([3, 0, 1, 1], (2, 2)), axis=1)

    arrays = [tf.constant(numbers((5, 4)))]
    lowered = lowered_as_traced(gathered, arrays)
    assert_slices_agree(lowered, index_of(lowered, "GatherV2"), arrays, xla=False)


@pytest.mark.filterwarnings("ignore::lowtide.errors.LowtideWarning")
def test_a_tensor_of_unknown_rank_in_a_loop_gets_no_axes():
    def step(x):
        y = tf.py_function(lambda x: x, [x], x.dtype)

        def body(count, total):
            product = tf.einsum("abc,abd->cd", y, y)
            product.set_shape((4, 4))
            return count + 1, total + product

        return tf.while_loop(lambda count, _: count < 2, body, (0, tf.zeros((4, 4))))[1]

    x = tf.ones((2, 3, 4))
    assert_same(lowtide.function(step, "min")(x), step(x))
