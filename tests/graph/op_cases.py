"""Small calls of every op that has a record, as the arguments of `tf.raw_ops`.

An array is data, which the tests replace. A list or a number is a constant that sets the op up.
A function is called inside the graph.
"""

import inspect
import itertools

import numpy as np
import tensorflow as tf

CASES = {}
_seeds = itertools.count()


def case(names, *arguments, **attrs):
    for name in names.split():
        CASES.setdefault(name, []).append((arguments, attrs))


def floats(*shape):
    return np.random.default_rng(next(_seeds)).uniform(0.5, 4, shape).astype(np.float32)


def ids(*shape, below=3):
    return np.random.default_rng(next(_seeds)).integers(below, size=shape, dtype=np.int32)


def flags(*shape):
    return (np.arange(np.prod(shape, dtype=int)) % 3 == 0).reshape(shape)


def words(*shape):
    return (1000 + ids(*shape, below=9000)).astype(bytes).astype(object)


def holding(content, make):
    """A handle or a list, whose content the tests cannot fetch."""

    def build():
        tensor = make(content)
        tensor.content = content
        return tensor

    return build


def variable(value):
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name="v")
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=value)]):
        return tf.identity(handle)


def table(make, fill):
    def build(keys):
        handle = make(key_dtype=tf.int64, value_dtype=tf.int64)
        with tf.control_dependencies([fill(table_handle=handle, keys=keys, values=keys + 7)]):
            return tf.raw_ops.RefIdentity(input=handle) if make is OLD else tf.identity(handle)

    return holding(np.arange(3), build)


def reference(value):
    stored = tf.raw_ops.VariableV2(shape=value.shape, dtype=value.dtype)
    return tf.raw_ops.Assign(ref=stored, value=value)


def as_list(value):
    return tf.raw_ops.TensorListFromTensor(tensor=value, element_shape=-1)


def array_handle():
    graph = tf.compat.v1.get_default_graph()
    if not graph.get_collection("array"):
        graph.add_to_collection("array", tf.raw_ops.TensorArrayV3(size=3, dtype=tf.float32)[0])
    return graph.get_collection("array")[0]


def as_array(value):
    return tf.raw_ops.TensorArrayScatterV3(
        handle=array_handle(), indices=[0, 1, 2], value=value, flow_in=0.0
    )


X, IMAGES, SQUARE = floats(3, 4, 6), floats(3, 7, 8, 2), floats(4, 4) / 9 + 3 * np.eye(4, dtype="f")
SIZES, OLD = np.array([5, 3, 4], np.int32), tf.raw_ops.HashTable

# Elementwise
UNARY = """Abs Ceil Cos Elu Erf Erfc Exp Expm1 Floor IsFinite IsInf IsNan LeakyRelu Log Log1p Neg
Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Softplus Softsign Sqrt Square Tanh
Identity StopGradient PreventGradient ZerosLike OnesLike AsString"""
ON_INTEGERS_TOO = """Add AddV2 Sub Mul Maximum Minimum SquaredDifference Pow Div FloorDiv FloorMod
Mod TruncateDiv TruncateMod Less LessEqual Greater GreaterEqual Equal NotEqual"""
case(UNARY, X)
case("Abs Neg Relu Sign Square Identity", SIZES)
case(f"{ON_INTEGERS_TOO} RealDiv DivNoNan", floats(3, 1, 6), floats(4, 6))
case(f"{ON_INTEGERS_TOO} BitwiseAnd", SIZES, np.array([2, 7, 3], np.int32))
case("Pow", X, 3.0)
case("Add AddV2", 4, 0)
case("Minimum", 4, lambda: tf.maximum(4, 2))
case("LogicalAnd LogicalOr", flags(4, 1), flags(4, 5))
case("LogicalNot", flags(3, 4))
case("Cast", X, DstT=tf.float64)
case("Cast", SIZES, DstT=tf.int64)
case("AddN", (X, floats(3, 4, 6)))
case("ClipByValue", X, 1.0, 3.0)
case("ClipByValue", X, floats(3, 4, 6) / 2, floats(3, 4, 6) + 2)
case("BiasAdd", X, floats(6))
case("BiasAdd", IMAGES, floats(7), data_format="NCHW")
case("SelectV2", flags(4), floats(3, 1), floats(3, 4))
case("Select", flags(4), floats(4, 4), floats(4, 4))  # The condition picks rows, not columns.
case("Select", flags(3, 4), floats(3, 4), floats(3, 4))
case("Select", True, floats(3, 4), floats(3, 4))
case("Bucketize", X, boundaries=[1.0, 2.0])
case("CheckNumerics", X, message="")
case("ApproximateEqual", X, X)
case("Bitcast", X, type=tf.int32)
case("Where", X)
case("HistogramFixedWidth", X, [0.0, 4.0], 4)
case("BoostedTreesBucketize", (floats(4),), ([1.0, 2.0],))
case("LowerBound UpperBound", [[1.0, 2.0]], floats(1, 4))
case("StringToHashBucket StringToHashBucketFast", words(3, 4), num_buckets=99)
case("StringToHashBucketStrong", words(3, 4), num_buckets=99, key=[1, 2])
case("StringToNumber StringLower StringUpper StringStrip DecodeBase64", words(3, 4))
case("StaticRegexReplace", words(3, 4), pattern="1", rewrite="2")
case("RegexReplace", words(3, 4), "1", "2")
case("StringSplit StringSplitV2", words(3), "5")

# Layout
case("IdentityN", (X, floats(5)))
case("EnsureShape", X, shape=[3, 4, 6])
case("Reshape", X, [-1, 8])
case("Reshape", SIZES, [-1])
case("ExpandDims", X, -2)
case("ExpandDims", np.array(3, np.int32), 0)
case("Squeeze", floats(3, 1, 4, 1), axis=[-3])
case("Squeeze", SIZES[:1], axis=[0])
case("Transpose", X, [2, 0, 1])
case("ReverseV2", X, [1])
case("Roll", X, [1], [0])
case("Pack", (X, floats(3, 4, 6)), axis=-2)
case("Pack", (4, 5))
case("ConcatV2", (X, floats(3, 2, 6)), -2)
case("ConcatV2", (SIZES, SIZES[:2] + 9), 0)
case("Unpack", X, num=4, axis=-2)
case("Unpack", SIZES, num=3)
case("Split", -1, X, num_split=2)
case("SplitV", X, [1, -1, 2], 2, num_split=3)
case("Pad", X, [[0, 0], [1, 2], [0, 0]])
case("PadV2", X, [[1, 0], [0, 0], [0, 0]], floats())
case("DynamicPartition", X, [0, 1, 0], num_partitions=2)
case("DynamicStitch ParallelDynamicStitch", ([0, 2], [1]), (floats(2, 3), floats(1, 3)))
SPARSE = (np.array([[0, 1], [2, 0]]), floats(2), np.array([3, 2]))
case("SparseToDense", SPARSE[0], SPARSE[2], SPARSE[1], floats())
case("SparseReorder", *SPARSE)
case("SparseSlice", *SPARSE, [0, 0], [2, 2])
case("SparseFillEmptyRows", *SPARSE, floats())
SPLITS = np.array([0, 1, 3])
case("RaggedTensorToTensor", -1, floats(3), floats(), (SPLITS,), row_partition_types=["ROW_SPLITS"])
case("RaggedTensorToSparse", (SPLITS,), floats(3))

# Indexing
case("Slice", X, [0, 1, 2], [-1, -1, 3])
case("Slice", X, [0, 0, 0], [3, -1, 6])  # It takes all of this tensor, but not of a longer one.
case("Slice", SIZES, [1], [-1])
case("StridedSlice", X, [0, 0, 1], [0, 0, 2], [1, 1, 1], ellipsis_mask=1, new_axis_mask=2)
case("StridedSlice", X, [1, 0], [2, 0], [1, -1], shrink_axis_mask=1, begin_mask=2, end_mask=2)
case("StridedSlice", SIZES, [1], [3], [1])
case("GatherV2", X, ids(2, 5), 1)
case("GatherV2", X, ids(3, 5), 2, batch_dims=1)
case("GatherV2", SIZES, [2, 0], 0)
case("Gather GatherNd", X, ids(5, 2))
case("ResourceGather ResourceGatherNd", holding(X, variable), ids(5, 2), dtype=tf.float32)
case("RaggedGather", (SPLITS,), floats(3), [1], OUTPUT_RAGGED_RANK=1)
case("TensorListGather", holding(X, as_list), [1], -1, element_dtype=tf.float32)
case("TensorArrayGatherV3", array_handle, [1], holding(X, as_array), dtype=tf.float32)
for combiner in ("Sum", "Mean", "SqrtN"):
    case(f"SparseSegment{combiner}", X, ids(4), [0, 0, 1, 3])
    case(f"SparseSegment{combiner}WithNumSegments", X, ids(4), [0, 0, 1, 3], 5)
case("Bincount", ids(4), 5, np.zeros(0, "f"))
case("DenseBincount", ids(3, 4), 5, [])
case("RaggedBincount", SPLITS, ids(3), 5, [])
case("SparseBincount", SPARSE[0], ids(2), SPARSE[2], 5, [])
case(" ".join(f"UnsortedSegment{each}" for each in ("Sum", "Prod", "Min", "Max")), X, ids(3), 5)

# Linear algebra
case("MatMul", floats(3, 4), floats(4, 5))
case("MatMul", floats(4, 3), floats(5, 4), transpose_a=True, transpose_b=True)
case("BatchMatMul", X, floats(3, 4, 5), adj_x=True)
case("BatchMatMulV2", floats(2, 1, 4, 6), floats(3, 5, 6), adj_y=True)
case("BatchMatMulV3", X, floats(6, 5), Tout=tf.float32)
case("Einsum", (X, floats(1, 5, 6)), equation="...ij,...kj->k...i")
case("Einsum", (X, floats(3, 6)), equation="bti,bi->tb")
case("Einsum", (floats(4, 4, 3),), equation="iij->ji")
case("SparseTensorDenseMatMul", *SPARSE, floats(2, 4))
WINDOW = {"strides": [1, 2, 2, 1]}
for padding in ("SAME", "VALID"):
    case("Conv2D DepthwiseConv2dNative", IMAGES, floats(3, 2, 2, 4), padding=padding, **WINDOW)
    case("MaxPool AvgPool", IMAGES, ksize=[1, 3, 2, 1], padding=padding, **WINDOW)
case("Conv2D", IMAGES, floats(3, 2, 2, 4), strides=[1] * 4, padding="VALID", dilations=[1, 2, 3, 1])
case("Conv3D", floats(3, 4, 4, 4, 2), floats(2, 2, 2, 2, 3), strides=[1] * 5, padding="VALID")
VOLUMES, CUBE = floats(3, 4, 4, 4, 2), {"strides": [1, 2, 2, 2, 1], "padding": "SAME"}
case("MaxPool3D AvgPool3D", VOLUMES, ksize=[1, 2, 3, 2, 1], **CUBE)
case("Conv3DBackpropInputV2", [3, 8, 7, 8, 5], floats(2, 2, 2, 5, 2), VOLUMES, **CUBE)
SPREAD = [3, 8, 7, 5], floats(3, 2, 5, 2), floats(3, 4, 4, 2)
case("Conv2DBackpropInput", *SPREAD, padding="SAME", **WINDOW)
case("SpaceToBatchND BatchToSpaceND", floats(4, 5, 3), [2], [[1, 0]])
case("ResizeBilinear ResizeNearestNeighbor", IMAGES, [4, 4])
NORMS = "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"
case(NORMS, IMAGES, floats(2), floats(2), floats(2), [1.0, 2.0], is_training=False)
case(NORMS, IMAGES, floats(2), floats(2), [], [], is_training=True)
case("Cholesky Lu Qr Svd SelfAdjointEigV2", SQUARE)
case("MatrixInverse MatrixDeterminant LogMatrixDeterminant", SQUARE)
case("MatrixSolve MatrixTriangularSolve BandedTriangularSolve", SQUARE, floats(4, 2))
case("TridiagonalSolve", floats(3, 4), floats(4, 2))

# Reductions
case("Sum EuclideanNorm Mean Max Min Prod", X, [-2])
case("Sum EuclideanNorm Mean Max Min Prod", X, [0, 2], keep_dims=True)
case("Prod", SIZES, [0])
case("All Any", flags(3, 4, 2), [2])
case("Softmax LogSoftmax", X)
case("Cumsum ArgMax ArgMin", X, 1)
case("TopKV2", X, 2)
case("Multinomial", floats(3, 6), 2)
case("Unique UniqueWithCounts", floats(4))
case("UniqueV2", X, [0])

# Creation
case("Const", value=tf.make_tensor_proto([4, 5]), dtype=tf.int32)
case("Shape Size Rank", X)
case("ShapeN", (X, floats(5)))
case("VariableShape", holding(X, variable))
case("Tile", X, [1, 2, 1])
case("OneHot", ids(4, 2), 5, 1.0, 0.0, axis=1)
case("Fill", [2, 3], floats())
case("BroadcastTo", floats(1, 3), [2, 3])
case("Range", 0, 5, 1)
case("Diag MatrixDiag", floats(3))
case("MatrixDiagV2 MatrixDiagV3", floats(3), 0, -1, -1, 0.0)
case(
    "ParseExampleV2",
    *([b"", b""], [], [], ["a"], [], (floats(3),)),
    num_sparse=0,
    sparse_types=[],
    ragged_value_types=[],
    ragged_split_types=[],
    dense_shapes=[[3]],
)

# State
KEYS, NONE = ids(3, 4).astype(np.int64), np.array(-1)
TABLE = table(tf.raw_ops.HashTableV2, tf.raw_ops.LookupTableImportV2)
case("ReadVariableOp", holding(X, variable), dtype=tf.float32)
case("LookupTableFindV2", TABLE, KEYS, NONE)
case("LookupTableFind", table(OLD, tf.raw_ops.LookupTableImport), KEYS, NONE)
case("LookupTableSizeV2", TABLE)
case("PlaceholderWithDefault", X, shape=None)
case("Snapshot", X)
case("Switch", X, False)
case("RefSwitch", holding(X, reference), False)
case("Merge", (X,))
case("TensorListFromTensor", X, -1)
case("TensorListGetItem", holding(X, as_list), 1, -1, element_dtype=tf.float32)
case("TensorArrayScatterV3", array_handle, [0, 1, 2], X, 0.0)
case("TensorArrayReadV3", array_handle, 1, holding(X, as_array), dtype=tf.float32)


def call(name, arguments, attrs):
    """Adds the op to the default graph, and returns it. A tuple is a list of inputs."""

    def tensor(value):
        if isinstance(value, tuple):
            return list(map(tensor, value))
        if isinstance(value, np.ndarray):
            return tf.compat.v1.placeholder_with_default(value, None)
        return value() if callable(value) else value

    make = getattr(tf.raw_ops, name)
    make(
        **dict(zip(inspect.signature(make).parameters, map(tensor, arguments), strict=False)),
        **attrs,
    )
    return tf.compat.v1.get_default_graph().get_operations()[-1]
