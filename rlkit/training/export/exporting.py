"""`export_policy`, and the description that it puts into the file."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from tensordict.nn import InteractionType, set_interaction_type

from rlkit._disk import atomic_write
from rlkit._extras import require
from rlkit._modes import copy_of
from rlkit.envs.base import EnvBase, check_is_env
from rlkit.envs.description import DescribedEnv
from rlkit.envs.predictor import MODE, SAMPLING, Predictor, interaction_of
from rlkit.envs.rollout import Policy, check_is_policy
from rlkit.envs.transforms.inference import InferencePolicy
from rlkit.graphs.recorder import no_validation
from rlkit.training.export.flat import FlatPolicy, Port
from rlkit.training.export.formats import WRITERS, trace
from rlkit.training.export.verifying import verify

FORMAT, VERSION = "rlkit-policy", 1


def export_policy(
    policy: Policy,
    path: str | os.PathLike[str],
    env: EnvBase | None = None,
    *,
    deterministic: bool | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a policy to a `.pt2` (`torch.export`) or `.onnx` file, and return its description.

    The file takes the env's own observations in any batch size, and gives its own actions as
    `evaluate` would. `policy` is from `load_policy` or `collector.inference_policy()`, or else any
    policy with the `env` that it acts in, whose transforms go into the file too. The file is run
    against the policy before it gets its name. The description, which it also holds, lists its
    `inputs` and `outputs`.

    `deterministic` is as in `evaluate`. A file that samples draws from the generator of its
    runtime: seed it with `torch.manual_seed`, or with `onnxruntime.set_seed` before the session.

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
    if file.suffix not in WRITERS:
        raise ValueError(f"The ending of {file} chooses the format: use .pt2 or .onnx.")
    _refuse_existing(file, overwrite)
    for module in ("onnx", "onnxscript", "onnxruntime") if file.suffix == ".onnx" else ():
        require(module, "Exporting to ONNX", "onnx")
    frozen, interaction = _frozen(policy, env), interaction_of(policy, deterministic)
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),  # A network may be under `torch.compile`.
        no_validation(),
        set_interaction_type(interaction),
    ):
        whole, flat = FlatPolicy(frozen), FlatPolicy(frozen)
        flat.prune()
        description = _describe(flat, SAMPLING if interaction == InteractionType.RANDOM else MODE)
        program = trace(flat)
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file, suffix=file.suffix) as draft:
            run = WRITERS[file.suffix](program, flat, draft, json.dumps(description))
            verify(run, flat, whole, same_noise=file.suffix == ".pt2")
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


def _describe(flat: FlatPolicy, act_by: str) -> dict[str, Any]:
    def entry(port: Port) -> dict[str, Any]:
        fields = {"name": port.name, "key": list(port.key), "role": port.role}
        layout = {"shape": list(port.shape), "dtype": str(port.dtype).removeprefix("torch.")}
        return fields | layout | flat.tables.get(port.key, {})

    ports = {"inputs": list(map(entry, flat.inputs)), "outputs": list(map(entry, flat.outputs))}
    return {"format": FORMAT, "version": VERSION, "act_by": act_by, **ports}
