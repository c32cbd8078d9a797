"""Write symbols out as an ONNX model. This is the only module that imports onnx."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from typedopt.adapters.onnx.symbols import Symbol
from typedopt.adapters.requirements import require

require("onnx", "onnx", (1, 19))  # Before that, it had a bfloat16 of its own.

import onnx  # noqa: E402

OPSET = 18


def write_model(inputs: Mapping[str, Symbol], outputs: Mapping[str, Symbol]) -> onnx.ModelProto:
    """Return the model that computes some symbols from others. Equal values are computed once."""
    graph = onnx.helper.make_graph([], "step", _declared(inputs), _declared(outputs))
    names = {symbol: name for name, symbol in inputs.items()}
    written: dict[Hashable, str] = {}
    pending = [*outputs.values()][::-1]
    while pending:  # A sum over the leaves is too deep for recursion.
        symbol = pending.pop()
        if missing := [arg for arg in symbol.args if arg not in names]:
            pending += [symbol, *reversed(missing)]
        elif symbol not in names:
            args = tuple(names[arg] for arg in symbol.args)
            data = None if symbol.value is None else symbol.value.tobytes()
            key = (symbol.op, symbol.shape, symbol.dtype, args, data)
            if key not in written:
                written[key] = f"{symbol.op}_{len(written)}"
                _add(graph, symbol, args, written[key])
            names[symbol] = written[key]
    for name, symbol in outputs.items():
        graph.node.append(onnx.helper.make_node("Identity", [names[symbol]], [name]))
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return onnx.helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="typedopt")


def _element_type(symbol: Symbol) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(symbol.dtype))


def _declared(symbols: Mapping[str, Symbol]) -> list[onnx.ValueInfoProto]:
    return [
        onnx.helper.make_tensor_value_info(name, _element_type(each), each.shape)
        for name, each in symbols.items()
    ]


def _add(graph: onnx.GraphProto, symbol: Symbol, args: tuple[str, ...], name: str) -> None:
    if symbol.value is not None:
        graph.initializer.append(onnx.numpy_helper.from_array(symbol.value, name))
        return
    operation = onnx.helper.make_node(symbol.op, args, [name])
    if symbol.op == "Cast":
        operation.attribute.append(onnx.helper.make_attribute("to", _element_type(symbol)))
    elif symbol.op.startswith("Reduce"):
        operation.attribute.append(onnx.helper.make_attribute("keepdims", 0))
    graph.node.append(operation)
