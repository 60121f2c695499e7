"""Tracing a flat policy, and writing the trace for torch or as ONNX."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from rlkit.training.export.flat import FlatPolicy, Named

DESCRIPTION = "rlkit.json"


@contextmanager
def exporting(by: str, advice: str) -> Iterator[None]:
    """Keep the exporters' chatter to themselves, and name the cause if they fail."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except OSError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        first = " ".join(str(cause).split())[:400]
        raise RuntimeError(
            f"{by} cannot take this policy. {type(cause).__name__}: {first}\n{advice}"
        ) from error
    finally:
        logging.disable(level)


def trace(flat: FlatPolicy) -> ExportedProgram:
    """The policy as a program for any batch size."""
    example = flat.example(7)
    given = {port.name: example[port.name] for port in flat.inputs}
    batch = {0: Dim("batch", min=1)}
    advice = (
        "The policy and its transforms must be tensor code for any batch size: no branch on a "
        "tensor's value, no NumPy and no generator of their own."
    )
    with exporting("torch.export", advice):
        shapes = dict.fromkeys(given, batch)
        return torch.export.export(_signed(flat), (), given, dynamic_shapes=shapes, strict=False)


def _signed(flat: FlatPolicy) -> nn.Module:
    """`flat` behind a signature that names its inputs, as the exporter wants."""

    class Signed(nn.Module):
        def forward(self, **given: Tensor) -> Named:
            return self.get_submodule("flat")(**given)

    names = ["self", *(port.name for port in flat.inputs)]
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(Signed.forward)["__signature__"] = Signature(parameters)
    signed = Signed()
    signed.add_module("flat", flat)
    return signed.eval()


def _write_pt2(
    program: ExportedProgram, flat: FlatPolicy, file: Path, description: str
) -> Callable[[Named], Named]:
    program.example_inputs = None  # They would be pickled.
    with exporting("torch.export.save", "Keep only tensors in the policy's state."):
        torch.export.save(program, file, extra_files={DESCRIPTION: description})
        module = torch.export.load(file).module()
    return lambda given: module(**given)


def _onnx_where(condition: Any, yes: Any, no: Any) -> Any:
    """ONNX Runtime cannot choose among booleans, nor among every kind of short integer."""
    from onnxscript import ir, opset18

    op: Any = opset18
    if yes.dtype not in (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.INT16):
        return op.Where(condition, yes, no)
    wide = [op.Cast(each, to=ir.DataType.INT32) for each in (yes, no)]
    return op.Cast(op.Where(condition, *wide), to=yes.dtype)


def _mend_draws(graph: Any) -> None:
    """Make the random nodes of an ONNX graph independent, whatever the runtime's seed.

    ONNX Runtime gives them linear congruential generators with neighbouring seeds. Under a small
    seed their streams are correlated, and start near 0. So each keeps one number in `stride`.
    """
    from onnx.helper import make_attribute, make_node

    nodes, stride = [], 1
    for node in graph.node:
        if node.op_type not in ("RandomUniformLike", "RandomNormalLike"):
            nodes.append(node)
            continue
        stride += 1
        (like,), (drawn,) = node.input, node.output
        axes, last, one, wide, every = (f"{drawn}.{n}" for n in range(5))
        node.input[0], node.output[0] = wide, every
        for each in node.attribute:
            if each.name == "high" and each.f == 1:  # Some round up to it, which defeats a mask.
                each.CopyFrom(make_attribute("high", 1 - 2**-24))
        nodes += [
            make_node("Constant", [], [axes], value_ints=[-1]),
            make_node("Constant", [], [last], value_int=-1),
            make_node("Unsqueeze", [like, axes], [one]),
            make_node("Concat", [one] * stride, [wide], axis=-1),
            node,
            make_node("Gather", [every, last], [drawn], axis=-1),
        ]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _write_onnx(
    program: ExportedProgram, flat: FlatPolicy, file: Path, description: str
) -> Callable[[Named], Named]:
    import onnxruntime

    inputs, outputs = ([port.name for port in ports] for ports in (flat.inputs, flat.outputs))
    with exporting("ONNX", "A .pt2 file has every operator of torch."):
        model = torch.onnx.export(
            program,
            input_names=inputs,
            output_names=outputs,
            custom_translation_table={torch.ops.aten.where.self: _onnx_where},
            verbose=False,
        )
        assert model is not None
        model.rename_axes({str(model.model.graph.inputs[0].shape[0]): "batch"})  # type: ignore[index]
        model.model.metadata_props[DESCRIPTION] = description
        proto = model.model_proto
        _mend_draws(proto.graph)
        file.write_bytes(proto.SerializeToString())
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    def run(given: Named) -> Named:
        results = session.run(outputs, {name: value.numpy() for name, value in given.items()})
        return dict(zip(outputs, map(torch.from_numpy, results), strict=True))

    return run


WRITERS = {".pt2": _write_pt2, ".onnx": _write_onnx}
