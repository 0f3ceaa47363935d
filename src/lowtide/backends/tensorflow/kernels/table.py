"""What each of TensorFlow's operations computes."""

from lowtide.graph.kinds import TRAITS, Kind, by_name

SAME_SHAPE = (
    *("CheckNumerics", "CheckNumericsV2", "DebugGradientIdentity", "EnsureShape"),
    *("GuaranteeConst", "Identity", "PreventGradient", "StopGradient"),
)
RESHAPES = ("ExpandDims", "Reshape", "Squeeze")

ALIASES = frozenset([*SAME_SHAPE, *RESHAPES, "Bitcast", "TensorListGetItem"])
"""The result of each of these shares the memory of its first input."""

_KINDS = by_name(
    {
        "view": " ".join(ALIASES)
        + " BroadcastTo Const Fill Range StatelessRandomGetKeyCounter Tile Transpose",
        "slice": "Slice Split SplitV StridedSlice Unpack",
        "shape": "OnesLike Rank Shape ShapeN Size ZerosLike",
        "elementwise": "Abs Add AddV2 BiasAdd Cast Ceil EluGrad Equal Floor FloorDiv FloorMod "
        "Greater GreaterEqual Inv LeakyRelu LeakyReluGrad Less LessEqual LogicalAnd LogicalNot "
        "LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual ReciprocalGrad Relu Relu6 Relu6Grad "
        "ReluGrad Round RsqrtGrad SelectV2 SeluGrad SigmoidGrad Sign Softsign SqrtGrad Square "
        "SquaredDifference Sub TanhGrad",
        "sum": "AddN",
        "division": "Div DivNoNan RealDiv Reciprocal Rsqrt Sqrt",
        "transcendental": "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Elu Erf Erfc Exp Expm1 Log "
        "Log1p Pow Selu Sigmoid Sin Sinh Softplus SoftplusGrad Tan Tanh _UnaryOpsComposition",
        "random": "StatelessRandomNormalV2 StatelessRandomUniformV2",
        "reindex": "Pad",
        "reduce": "All Any BiasAddGrad EuclideanNorm Max Mean Min Prod Sum",
        "softmax": "LogSoftmax Softmax SoftmaxCrossEntropyWithLogits "
        "SparseSoftmaxCrossEntropyWithLogits",
        "concat": "ConcatV2",
        "match": "MaxPool3DGrad MaxPool3DGradGrad MaxPoolGrad MaxPoolGradGrad MaxPoolGradGradV2 "
        "MaxPoolGradV2",
    }
)
_SMOOTH = (
    "Abs Add AddV2 BiasAdd Cos Elu Erf Erfc Exp Expm1 LeakyRelu Maximum Minimum Mul Neg Relu "
    "Relu6 Select SelectV2 Selu Sigmoid SigmoidGrad Sin Softplus Square SquaredDifference Sub "
    "Tanh TanhGrad"
)
SMOOTH = frozenset(_SMOOTH.split())
"""See `Op.smooth`."""
_ELEMENT_BY_ELEMENT = ("elementwise", "sum", "division", "transcendental")


def kind_of(op: str) -> Kind:
    """Look an operation up by its type. Products are found by their arithmetic instead."""
    if op.startswith(("Gather", "ResourceGather")):
        return "gather"
    return _KINDS.get(op, "opaque")


def is_fusible(op: str) -> bool:
    """Whether XLA makes an operation of this type part of a loop over elements."""
    return bool(TRAITS[kind_of(op)].fusion)


def is_element_by_element(op: str) -> bool:
    """Whether the result of such an operation has the shape that its inputs broadcast to."""
    return kind_of(op) in _ELEMENT_BY_ELEMENT
