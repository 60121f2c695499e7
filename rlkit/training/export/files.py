"""A policy in one file that runs without rlkit."""

import io
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn
from torch.export import Dim, ExportedProgram

from rlkit._disk import atomic_write
from rlkit._extras import require
from rlkit._modes import copy_of
from rlkit.envs import EnvBase
from rlkit.envs.base import check_is_env
from rlkit.envs.description import DescribedEnv
from rlkit.envs.predictor import Predictor
from rlkit.envs.rollout import Policy, check_is_policy
from rlkit.envs.transforms.inference import InferencePolicy
from rlkit.training.export.module import FlatPolicy, Named, Port

FORMAT, VERSION = "rlkit-policy", 1
DESCRIPTION = "rlkit.json"


def export_policy(
    policy: Policy,
    path: str | os.PathLike[str],
    env: EnvBase | None = None,
    *,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a policy to a `.pt2` (`torch.export`) or `.onnx` file, and return its description.

    The file takes the env's own observations in any batch size, and gives its own actions as
    `evaluate` would. `policy` is from `load_policy` or `collector.inference_policy()`, or else any
    policy with the `env` that it acts in, whose transforms go into the file too. The file is run
    against the policy before it gets its name. The description, which it also holds, lists its
    `inputs` and `outputs`.

    >>> import tempfile
    >>> from rlkit.envs import GymEnv
    >>> from rlkit.modules import MLP, QValueActor
    >>> env = GymEnv("CartPole-v1")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = export_policy(QValueActor(MLP(4, 2), env.action_spec), f"{folder}/q.pt2", env)
    ...     exported = torch.export.load(f"{folder}/q.pt2").module()
    >>> exported(observation=torch.zeros(5, 4))["action"].shape
    torch.Size([5])
    """
    file = Path(path)
    if file.suffix not in _WRITERS:
        raise ValueError(f"The ending of {file} chooses the format: use .pt2 or .onnx.")
    _refuse_existing(file, overwrite)
    for module in ("onnx", "onnxscript", "onnxruntime") if file.suffix == ".onnx" else ():
        require(module, "Exporting to ONNX", "onnx")
    frozen = _frozen(policy, env)
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),  # A network may be under `torch.compile`.
        set_interaction_type(InteractionType.DETERMINISTIC),
    ):
        whole, flat = FlatPolicy(frozen), FlatPolicy(frozen)
        flat.prune()
        description = _describe(flat)
        program = _trace(flat)
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file, suffix=file.suffix) as draft:
            run = _WRITERS[file.suffix](program, flat, draft, json.dumps(description))
            _verify(run, flat, whole, same_noise=file.suffix == ".pt2")
            _refuse_existing(file, overwrite)
    return description


def _refuse_existing(file: Path, overwrite: bool) -> None:
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder. Name the file to write.")
    if os.path.lexists(file) and not overwrite:
        raise FileExistsError(f"{file} exists. Choose another name, or ask to overwrite it.")


def _frozen(policy: Policy, env: EnvBase | None) -> InferencePolicy:
    check_is_policy(policy)
    if isinstance(policy, InferencePolicy):
        return copy_of(policy).cpu()
    if env is None and isinstance(
        predictor := getattr(getattr(policy, "predict", None), "__self__", None), Predictor
    ):
        env = DescribedEnv(predictor.specs, 1, "cpu")  # It is from `load_policy`.
    if env is None or policy is None:
        raise TypeError(
            "export_policy needs the specs and transforms of an env. Pass "
            "collector.inference_policy(), or a policy with env=."
        )
    check_is_env(env)
    return InferencePolicy(policy, env).cpu()


def _describe(flat: FlatPolicy) -> dict[str, Any]:
    def entry(port: Port) -> dict[str, Any]:
        fields = {"name": port.name, "key": list(port.key), "role": port.role}
        layout = {"shape": list(port.shape), "dtype": str(port.dtype).removeprefix("torch.")}
        return fields | layout

    ports = {"inputs": list(map(entry, flat.inputs)), "outputs": list(map(entry, flat.outputs))}
    return {"format": FORMAT, "version": VERSION, **ports}


@contextmanager
def _exporting(by: str, advice: str) -> Iterator[None]:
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


def _trace(flat: FlatPolicy) -> ExportedProgram:
    example = flat.example(7)
    given = {port.name: example[port.name] for port in flat.inputs}
    batch = {0: Dim("batch", min=1)}
    advice = (
        "The policy and its transforms must be tensor code for any batch size: no branch on a "
        "tensor's value, no NumPy and no generator of their own."
    )
    with _exporting("torch.export", advice):
        shapes = dict.fromkeys(given, batch)
        return torch.export.export(_signed(flat), (), given, dynamic_shapes=shapes, strict=False)


def _signed(flat: FlatPolicy) -> nn.Module:
    """`flat` behind a signature that names its inputs, as the exporter wants."""

    class Signed(nn.Module):
        def forward(self, **given: torch.Tensor) -> Named:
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
    with _exporting("torch.export.save", "Keep only tensors in the policy's state."):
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


def _write_onnx(
    program: ExportedProgram, flat: FlatPolicy, file: Path, description: str
) -> Callable[[Named], Named]:
    import onnxruntime

    inputs, outputs = ([port.name for port in ports] for ports in (flat.inputs, flat.outputs))
    with _exporting("ONNX", "A .pt2 file has every operator of torch."):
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
        file.write_bytes(model.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    def run(given: Named) -> Named:
        results = session.run(outputs, {name: value.numpy() for name, value in given.items()})
        return dict(zip(outputs, map(torch.from_numpy, results), strict=True))

    return run


_WRITERS = {".pt2": _write_pt2, ".onnx": _write_onnx}


def _verify(
    run: Callable[[Named], Named], flat: FlatPolicy, whole: FlatPolicy, *, same_noise: bool
) -> None:
    """Compare the file with the unpruned policy over a few steps, in two batch sizes."""
    wrong: dict[str, list[bool]] = {port.name: [] for port in flat.outputs}
    for batch in (1, 8):
        expected: Named = {}
        for step in range(4):
            given = whole.example(batch)
            for port in whole.inputs if step else ():
                if port.role == "state":
                    given[port.name] = expected[f"next_{port.name}"]
            given["is_init"] = (
                torch.arange(batch).unsqueeze(-1) % 4 == 3 if step else given["is_init"]
            )
            before = torch.get_rng_state()
            expected = whole(**given)
            comparable = same_noise or before.equal(torch.get_rng_state())
            torch.set_rng_state(before)
            with _exporting("The exported file", "Nothing was written."):
                found = run({port.name: given[port.name].clone() for port in flat.inputs})
            for name, rows in wrong.items():
                if found[name].shape != expected[name].shape:
                    rows += [True] * batch
                elif comparable:
                    rows += _differ(found[name], expected[name])
    for name, rows in wrong.items():
        if sum(rows) > 1:  # Rounding may tip one choice between nearly equal actions.
            raise RuntimeError(
                f"The exported {name!r} differs from the policy's in {sum(rows)} of {len(rows)} "
                "trials, so nothing was written. Does the policy keep state in attributes? It "
                'must write its state under "next" and read it from the root.'
            )


def _differ(found: torch.Tensor, expected: torch.Tensor) -> list[bool]:
    """For each row, whether it is off by more than rounding."""
    slack = 1.0 if expected.dtype is torch.uint8 and expected.ndim > 2 else 1e-3  # Pixels round.
    close = found.double().isclose(expected.double(), 1e-3, slack, equal_nan=True)
    return (~close.reshape(len(close), -1).all(1)).tolist()
