"""A graph in int8, by ONNX Runtime's quantiser."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from efpn_d2.inference.onnx_model import graph_inputs
from efpn_d2.inference.onnx_session import import_runtime

# What a convolution gives stays in bytes through these. `float()` in the source ends that.
_ARITHMETIC = ("Add", "Mul", "MatMul")
_OF_ONE_MAP = ("Relu", "MaxPool", "Resize", "Slice", "Split", "Transpose", "Reshape", "Flatten", "Gather")


def quantized(
    model: onnx.ModelProto, tiles: Iterable[np.ndarray], min_score: float, keep_floats: bool
) -> onnx.ModelProto:
    """`model` must have its constants folded. Each feature map's bytes span its mean range on `tiles`.

    With `keep_floats` the kernels stay in fp32, and are rounded when the graph is opened.
    """
    import_runtime()
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    feeds = (graph_inputs(tile, min_score) for tile in tiles)

    class Reader(CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    nodes = list(_nodes_to_quantize(model.graph))
    with TemporaryDirectory() as folder, _root_logger_silenced():
        source, result = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantize_static(
            source,
            result,
            Reader(),
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            nodes_to_quantize=[node.name for node in nodes],
            per_channel=True,
            # With 7-bit weights no sum overflows on a CPU without VNNI, so one check holds for every CPU.
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            extra_options={
                "CalibMovingAverage": True,
                "AddQDQPairToWeight": keep_floats,
                "OpTypesToExcludeOutputQuantization": ["Gemm"],
            },
        )
        quantized_model = onnx.load(result)
    del quantized_model.graph.value_info[:]  # the shapes that it inferred mistake some sizes for equal
    _take_shapes_from_bytes(quantized_model.graph)
    _join_at_one_scale(quantized_model.graph)
    return quantized_model


def _nodes_to_quantize(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Convolutions, the box heads' hidden layers, and what only moves or adds their bytes. Boxes stay in fp32."""
    in_bytes: set[str] = set()
    for node in graph.node:
        kind, are_bytes = node.op_type, [name in in_bytes for name in node.input]
        combines = (kind in _ARITHMETIC and any(are_bytes)) or (kind == "Concat" and all(are_bytes))
        if kind == "Conv" or combines or (kind in _OF_ONE_MAP and are_bytes[0]):
            in_bytes.update(node.output)
            yield node
        elif kind == "Gemm" and "box_head" in node.name:
            yield node


def _take_shapes_from_bytes(graph: onnx.GraphProto) -> None:
    """Or a whole feature map would be turned back into floats, only to be measured."""
    in_bytes = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for node in graph.node:
        if node.op_type == "Shape":
            node.input[0] = in_bytes.get(node.input[0], node.input[0])


def _join_at_one_scale(graph: onnx.GraphProto) -> None:
    """Round each part that is made only to be concatenated as the whole is. Joining them is then a plain copy."""
    maker = {name: node for node in graph.node for name in node.output}
    initializers = {tensor.name: tensor for tensor in graph.initializer}

    def zero_point(node: onnx.NodeProto) -> int:
        return int(onnx.numpy_helper.to_array(initializers[node.input[2]]))

    readers = Counter(name for node in graph.node for name in node.input)
    for whole in (node for node in graph.node if node.op_type == "QuantizeLinear"):
        joining = maker.get(whole.input[0])
        for part in joining.input if joining and joining.op_type == "Concat" else ():
            if part in maker and maker[part].op_type == "DequantizeLinear" and readers[part] == 1:
                rounding = maker[maker[part].input[0]]
                # A zero point of 0 may stand for a ReLU, which the quantiser has left out.
                keeps_relu = zero_point(rounding) > 0 or zero_point(whole) == 0
                if keeps_relu and maker[rounding.input[0]].op_type in ("Conv", "Add"):
                    rounding.input[1:] = maker[part].input[1:] = whole.input[1:]


@contextmanager
def _root_logger_silenced() -> Iterator[None]:
    """The quantiser logs there, and Python would then give the user's program a handler for good."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
