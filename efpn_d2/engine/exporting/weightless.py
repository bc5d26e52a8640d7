"""Graphs that hold no weights, so that a model file needs only the one copy that PyTorch reads.

A traced graph begins with its "preparation": the nodes that fold norms into kernels and lay them out. A quantiser
wants their results instead, so they are worked out for it, and afterwards the preparation is put back.
"""

from collections.abc import Collection, Iterable, Mapping, Set

import numpy as np
import onnx
from onnx import numpy_helper

from efpn_d2.inference.graphs import WEIGHT_PREFIX, Graph
from efpn_d2.inference.onnx_session import import_runtime

Nodes = list[onnx.NodeProto]


def with_constants_folded(model: onnx.ModelProto, sparing: Collection[str] = ()) -> onnx.ModelProto:
    """All that depends on no input becomes initializers, unless it depends on the tensors named in `sparing`."""
    constant, others = _divided(model.graph, {WEIGHT_PREFIX + name for name in sparing})
    wanted = sorted(_outputs(constant) & _inputs(others))
    outputs = map(onnx.helper.make_empty_tensor_value_info, wanted)
    folding = _rebuilt(model, constant, model.graph.initializer, outputs)
    values = _evaluated(folding) if wanted else []
    folded = map(numpy_helper.from_array, values, wanted)
    return _rebuilt(model, others, [*model.graph.initializer, *folded], model.graph.output)


def without_kernels(model: onnx.ModelProto, traced: onnx.ModelProto, kernels: Mapping[str, np.ndarray]) -> Graph:
    """`model`, which came from `traced`, made to take whichever of the `kernels` it needs as it is opened."""
    source = with_constants_folded(traced, sparing=kernels)
    made_in_model = _outputs(model.graph.node)
    preparation = [node for node in _divided(source.graph)[0] if made_in_model.isdisjoint(node.output)]
    made = made_in_model | _outputs(preparation)
    by_name = {tensor.name: tensor for tensor in (*model.graph.initializer, *source.graph.initializer)}
    initializers = [tensor for name, tensor in by_name.items() if name not in made]
    result = _rebuilt(model, [*preparation, *model.graph.node], initializers, model.graph.output)
    taken = {}
    for tensor in result.graph.initializer:
        if (name := tensor.name.removeprefix(WEIGHT_PREFIX)) in kernels:
            onnx.external_data_helper.set_external_data(tensor, "given")
            tensor.ClearField("raw_data")
            taken[name] = kernels[name]
    return Graph(result.SerializeToString(), taken)


def _evaluated(model: onnx.ModelProto) -> list[np.ndarray]:
    """The outputs of a graph with no inputs. Optimising it would lose tensors that are copies of each other."""
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, {})


def _divided(graph: onnx.GraphProto, variable: Set[str] = frozenset()) -> tuple[Nodes, Nodes]:
    """The nodes that depend on neither an input nor the `variable` initializers, and the others."""
    known = {"", *(tensor.name for tensor in graph.initializer)} - variable
    constant, others = [], []
    for node in graph.node:
        if known.issuperset(_inputs([node])):
            known.update(node.output)
            constant.append(node)
        else:
            others.append(node)
    return constant, others


def _rebuilt(
    model: onnx.ModelProto,
    nodes: Iterable[onnx.NodeProto],
    initializers: Iterable[onnx.TensorProto],
    outputs: Iterable[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    """A model like `model`, of only those nodes, initializers and inputs that `outputs` need."""
    outputs = list(outputs)
    needed, kept = {output.name for output in outputs}, []
    for node in reversed(list(nodes)):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed |= _inputs([node])
    inputs = [value for value in model.graph.input if value.name in needed]
    tensors = [tensor for tensor in initializers if tensor.name in needed]
    graph = onnx.helper.make_graph(kept[::-1], model.graph.name, inputs, outputs, tensors)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _inputs(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """With those of the branches inside them."""
    names: set[str] = set()
    for node in nodes:
        names.update(node.input, *(_inputs(attribute.g.node) for attribute in node.attribute))
    return names


def _outputs(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output}
