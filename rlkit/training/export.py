"""A policy in one file that runs without rlkit."""

import io
import json
import keyword
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from rlkit._disk import atomic_write
from rlkit._extras import require
from rlkit._keys import KeyPath, show
from rlkit._modes import copy_of
from rlkit._tensordicts import Leaves, align, build, flatten, groups_of
from rlkit._tracing import tracing
from rlkit.envs.base import EnvBase, check_is_env
from rlkit.envs.description import DescribedEnv
from rlkit.envs.layout import IS_INIT, EnvSpecs, Foreign
from rlkit.envs.predictor import Predictor
from rlkit.envs.rollout import Policy, check_is_policy
from rlkit.envs.transforms.inference import InferencePolicy, Segment
from rlkit.graphs.recorder import no_validation
from rlkit.specs.columns import by_key, labels_of

FORMAT, VERSION = "rlkit-policy", 1
DESCRIPTION = "rlkit.json"

Named = dict[str, Tensor]
_ESCAPES = ("numpy", "item", "tolist", "__array__", "__bool__", "__int__", "__float__", "__index__")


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
        no_validation(),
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
    predictor = getattr(getattr(policy, "predict", None), "__self__", None)
    if env is None and isinstance(predictor, Predictor):
        env = DescribedEnv(predictor.specs, 1, "cpu")  # It is from `load_policy`.
    if env is None or policy is None:
        raise TypeError(
            "export_policy needs the specs and transforms of an env. Pass "
            "collector.inference_policy(), or a policy with env=."
        )
    check_is_env(env)
    return InferencePolicy(policy, env).cpu()


class Port(NamedTuple):
    """An input or an output. `shape` leaves out the batch."""

    key: KeyPath
    role: Literal["observation", "is_init", "state", "action"]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def name(self) -> str:
        """The key as an identifier."""
        name = re.sub(r"\W", "_", "_".join(self.key), flags=re.ASCII)
        taken = keyword.iskeyword(name) or name == "self"
        return f"_{name}" if taken or name[0].isdigit() else name

    def zeros(self, batch: int) -> Tensor:
        """A batch of zeros."""
        return torch.zeros((batch, *self.shape), dtype=self.dtype)


class FlatPolicy(nn.Module):
    """Takes observations, `is_init` and state by name, and gives actions and the next state.

    At first it has every input that the policy could read. `prune` drops those that it does not.
    """

    def __init__(self, policy: InferencePolicy) -> None:
        super().__init__()
        self.policy, self.specs = policy, policy.specs
        self.generator = torch.Generator().manual_seed(0)
        self.groups = dict(self.specs.flat.groups)
        self.tables = _table_entries(self.specs)
        # Labels that are numbers pass as themselves, since an index could be mistaken for one.
        self.numbers = {
            key: torch.tensor(entry["labels"])
            for key, entry in self.tables.items()
            if all(type(label) in (int, float) for label in entry.get("labels", [None]))
        }
        self.inputs = [
            *(
                Port(k, "observation", (*s.shape,), self.numbers.get(k, s).dtype)
                for k, s in self.specs.flat.observed.items()
                if k not in self.specs.reported
            ),
            Port(IS_INIT, "is_init", (1,), torch.bool),
        ]
        self.starts: Leaves = {}  # The numbers by which the env knows index 0.
        for key, spec in {**self.specs.flat.observed, **self.specs.flat.actions}.items():
            if (start := torch.as_tensor(getattr(spec, "start", 0))).any():
                self.starts[key] = start
        first = policy(build(self._indexed(self.example(2)), torch.Size([2]), self.groups))
        self.groups |= {k[1:] if k[0] == "next" else k: v for k, v in groups_of(first).items()}
        written = flatten(first)

        def port(key: KeyPath, role: Any) -> Port:
            dtype = self.numbers.get(key, written[key]).dtype
            return Port(key, role, (*written[key].shape[1:],), dtype)

        states = [port(key, "state") for key in written if key[0] == "next"]
        self.outputs = [*(port(key, "action") for key in self.specs.flat.actions), *states]
        self.inputs += [state._replace(key=state.key[1:]) for state in states]
        self.unread: list[Port] = []
        self.checks_inputs = False  # Not before `prune`, where it would look like reading them all.
        names: dict[str, KeyPath] = {}
        for each in (*self.inputs, *self.outputs):
            if names.setdefault(each.name, each.key) != each.key:
                raise ValueError(
                    f"{show(names[each.name], each.key)} would both be named {each.name!r} in the "
                    "file. Rename one of them."
                )

    def example(self, batch: int) -> Named:
        """Random observations at the start of an episode, for all inputs."""
        given = {port.name: port.zeros(batch) for port in self.inputs}
        for port in self.inputs:
            if port.role == "observation":
                spec = self.specs.flat.observed[port.key]
                value = spec.rand((batch,), generator=self.generator)
                if spec.dtype.is_floating_point:  # Bounds may be as wide as the dtype.
                    value = spec.project(torch.randn(value.shape, generator=self.generator))
                if port.key in self.specs.flat.masks:
                    choices, size = self.specs.flat.masks[port.key], torch.Size([batch])
                    value = (value > 0).contiguous()
                    for part in choices.split(value, size):
                        part[..., 0] |= ~part.any(-1)
                given[port.name] = self._outside(port.key, value).to(port.dtype)
        return given | {"is_init": torch.ones(batch, 1, dtype=torch.bool)}

    def _indexed(self, given: Named) -> Leaves:
        """The inputs by key, with discrete values counted from 0."""
        leaves = {port.key: given[port.name] for port in self.inputs}
        for key in self.numbers.keys() & leaves:
            matches = leaves[key].unsqueeze(-1) == self.numbers[key]
            leaves[key] = (matches * torch.arange(1, matches.shape[-1] + 1)).sum(-1) - 1
        return leaves | {k: leaves[k] - start for k, start in self.starts.items() if k in leaves}

    def _outside(self, key: KeyPath, value: Tensor) -> Tensor:
        """A value as the env or the table has it."""
        if key in self.numbers:
            return self.numbers[key].index_select(0, value)
        return value + self.starts[key] if key in self.starts else value

    def forward(self, **given: Tensor) -> Named:
        batch = next(iter(given.values())).shape[0]
        leaves: Leaves = {port.key: port.zeros(batch) for port in self.unread}
        leaves |= self._indexed(given)
        for key, role, *_ in self.inputs:
            if role == "state":  # As a collector does at the start of an episode.
                starts = align(leaves[IS_INIT].squeeze(-1), leaves[key])
                leaves[key] = _unless(starts, leaves[key])
        if (unusable := self._unusable(leaves) if self.checks_inputs else None) is not None:
            # The best of NaNs is an index out of range, which would fail the whole batch.
            leaves = {
                k: _unless(v.isnan(), v) if v.is_floating_point() else v for k, v in leaves.items()
            }
        written = flatten(self.policy(build(leaves, torch.Size([batch]), self.groups)))
        for key in self.specs.flat.actions:
            written[key] = self._answer(key, written[key], unusable)
        return {port.name: written[port.key].clone() for port in self.outputs}

    def _unusable(self, leaves: Leaves) -> Tensor | None:
        """The rows that hold a NaN or an unknown label. A file has no way to raise an error."""
        flags = []
        for port in self.inputs:
            value, labels = leaves[port.key], self.tables.get(port.key, {}).get("labels")
            if value.is_floating_point():
                flags.append(value.isnan().unsqueeze(-1).flatten(1))
            elif labels:
                flags.append(((value < 0) | (value >= len(labels))).unsqueeze(-1))
        return torch.cat(flags, 1).any(1) if flags else None

    def _answer(self, key: KeyPath, action: Tensor, unusable: Tensor | None) -> Tensor:
        """The action as the env takes it, or in an unusable row one that no env would take."""
        if unusable is None or not action.dtype.is_signed:
            return self._outside(key, action)
        rows = align(unusable, action)
        action = self._outside(key, action.masked_fill(rows, 0))
        none = torch.nan if action.is_floating_point() else torch.iinfo(action.dtype).min
        return action.masked_fill(rows, none)

    def prune(self) -> None:
        """Keep the inputs that the actions depend on, now or through the state."""
        given = self.example(2)
        with tracing(), _Sources(given) as sources:
            results = self(**given)
        needed: set[str] = set()
        pending = [port.name for port in self.outputs if port.role == "action"]
        states = {port.name for port in self.inputs if port.role == "state"}
        for name in pending:
            pending += [f"next_{each}" for each in (sources.of(results[name]) - needed) & states]
            needed |= sources.of(results[name])
        if states and not states & needed and not self._steps_differ():
            # Without state every step is taken as a first one, so `is_init` may be unread too.
            self.inputs = [port for port in self.inputs if port.role != "state"]
            self.outputs = [port for port in self.outputs if port.role != "state"]
            self.prune()
            return
        needed = needed or {self.inputs[0].name}  # Something must tell the size of the batch.
        self.unread = [port for port in self.inputs if port.name not in needed]
        self.inputs = [port for port in self.inputs if port.name in needed]
        self.outputs = [port for port in self.outputs if port.name in pending]
        self.checks_inputs = True

    def _steps_differ(self) -> bool:
        parts = self.policy.modules()
        return any(part.steps_differ for part in parts if isinstance(part, Segment))


def _table_entries(specs: EnvSpecs) -> dict[KeyPath, dict[str, Any]]:
    """For a policy that learned from a table, the columns and labels that each entry holds."""
    table = specs.foreign or Foreign(None)
    entries: dict[KeyPath, dict[str, Any]] = {}
    for key, columns in by_key((*table.observation_columns, *table.action_columns)).items():
        entries[key] = {"columns": [column.name for column in columns]}
        if columns[0].labels:
            entries[key]["labels"] = json.loads(json.dumps(labels_of(columns)))
    return entries


def _unless(mask: Tensor, value: Tensor) -> Tensor:
    return value & ~mask if value.dtype is torch.bool else value.masked_fill(mask, 0)


class _Sources(TorchFunctionMode):
    """Follows which of some tensors each block of memory was computed from."""

    def __init__(self, given: Named) -> None:
        super().__init__()
        # The tensor is kept so that its address is not used again.
        self.blocks = {_address(value): ({name}, value) for name, value in given.items()}
        self.escaped: set[str] = set()  # What went to Python or NumPy may be in any result.

    def of(self, tensor: Tensor) -> set[str]:
        return self.blocks.get(_address(tensor), (set(), None))[0] | self.escaped

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        names = set().union(*map(self.of, _tensors([args, list((kwargs or {}).values())])))
        if func.__name__ in _ESCAPES:
            self.escaped |= names
        for tensor in _tensors(args[0] if func.__name__ == "__setitem__" else result):
            self.blocks[_address(tensor)] = names | self.of(tensor), tensor
        return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _describe(flat: FlatPolicy) -> dict[str, Any]:
    def entry(port: Port) -> dict[str, Any]:
        fields = {"name": port.name, "key": list(port.key), "role": port.role}
        layout = {"shape": list(port.shape), "dtype": str(port.dtype).removeprefix("torch.")}
        return fields | layout | flat.tables.get(port.key, {})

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


def _differ(found: Tensor, expected: Tensor) -> list[bool]:
    """For each row, whether it is off by more than rounding."""
    slack = 1.0 if expected.dtype is torch.uint8 and expected.ndim > 2 else 1e-3  # Pixels round.
    close = found.double().isclose(expected.double(), 1e-3, slack, equal_nan=True)
    return (~close.reshape(len(close), -1).all(1)).tolist()
