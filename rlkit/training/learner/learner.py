"""`Learner`: loss, backward, clipping, optimiser and targets as one step, and its saved state."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from rlkit._keys import show
from rlkit._numbers import whole
from rlkit._tensordicts import Leaves, build, flatten, frame_of, read, write
from rlkit._timing import timed
from rlkit.data import ReplayBuffer, Stack
from rlkit.data.batching import minibatch_stacks
from rlkit.objectives import LossModule
from rlkit.training.learner.loops import run_updates
from rlkit.training.learner.update import Update

_REWARD = ("next", "reward")
_NO_BATCH = torch.Size()
_ADVICE = "Build the learner with the same networks and optimiser as the one that was saved."


class Learner:
    """Minimises a loss, one batch at a time.

    Args:
        loss: A module from a TensorDict to a TensorDict. The scalar entries whose names start
            with `loss` are summed and minimised. If it has a `phase`, each phase is compiled
            apart, and if it has `advance()`, that is called after each update. The same holds for
            each `LossModule` within it.
        optimizer: An optimiser, or a list of them, that holds every weight of the loss that is not
            frozen. Those that get no gradient in an update are not stepped. Schedulers work as
            usual. `.grad` is left empty.
        max_grad_norm: Scale the gradients down to this norm, taken over all of them together.
        target_updater: An object whose `step()` is called after the optimiser's. By default it is
            the `TargetUpdater` that was built on the loss, unless you step that yourself.
        compile: Run the update as one compiled graph. If that is impossible, `True` warns and
            runs eagerly, and `"strict"` raises.
        cudagraph: On a GPU, capture the compiled update as a CUDA graph.

    >>> class Fit(nn.Linear):
    ...     def forward(self, td):
    ...         return TensorDict(loss=(super().forward(td["x"]) - 1).square().mean())
    >>> loss = Fit(2, 1)
    >>> learner = Learner(loss, torch.optim.Adam(loss.parameters(), 0.1))
    >>> for _ in range(100):
    ...     out = learner.step(TensorDict(x=torch.randn(8, 2), batch_size=[8]))
    >>> bool(out["loss"] < 0.01), learner.updates
    (True, 100)
    """

    _update_type = Update

    def __init__(
        self,
        loss: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        max_grad_norm: float | None = None,
        target_updater: Any = None,
        compile: bool | Literal["strict"] = False,
        cudagraph: bool = True,
    ) -> None:
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        _check_types(loss, optimizers, target_updater)
        self._update = self._update_type(
            loss, optimizers, target_updater, compile=compile, cudagraph=cudagraph
        )
        self._optimizer, self._compile, self._cudagraph = optimizer, compile, cudagraph
        self._first_rates = [[float(g["lr"]) for g in each.param_groups] for each in optimizers]
        self.max_grad_norm = max_grad_norm

    def __del__(self) -> None:
        """Free a GPU's memory now: the graphs refer to their update, so they would linger."""
        for graph in self._update.graphs if "_update" in vars(self) else ():
            graph.release()

    # The graph is built on the next five, so they cannot be assigned to: make a new Learner.

    @property
    def loss(self) -> Any:
        """The loss."""
        return self._update.loss

    @property
    def optimizer(self) -> Any:
        """The optimiser, or the list of them."""
        return self._optimizer

    @property
    def target_updater(self) -> Any:
        """What moves the targets, or None."""
        return self._update.target_updater

    @property
    def compile(self) -> bool | Literal["strict"]:
        """What was asked for. `compiled` says what runs."""
        return self._compile

    @property
    def cudagraph(self) -> bool:
        """What was asked for. `captured` says what runs."""
        return self._cudagraph

    @property
    def max_grad_norm(self) -> float | None:
        """The limit of the gradients' norm. It may be assigned to."""
        return self._update.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        if limit is not None and not limit > 0:
            raise ValueError(f"max_grad_norm must be positive, or None not to clip, not {limit}.")
        self._update.max_grad_norm = None if limit is None else float(limit)

    @property
    def updates(self) -> int:
        """How many updates have been applied."""
        return self._update.count

    @updates.setter
    def updates(self, count: int) -> None:
        self._update.count = count

    @property
    def compiled(self) -> bool:
        """Whether updates have run as compiled code, and still do."""
        graphs = self._update.graphs
        return graphs[0].compiled and not any(graph.eager for graph in graphs)

    @property
    def captured(self) -> bool:
        """Whether they run as CUDA graphs."""
        return all(graph.captured for graph in self._update.graphs)

    @property
    def compilations(self) -> int:
        """How many different graphs have been compiled."""
        return sum(graph.compilations for graph in self._update.graphs)

    @property
    def compile_seconds(self) -> float:
        """The time spent on tracing, compiling and checking."""
        return sum(graph.compile_seconds for graph in self._update.graphs)

    @timed("update")
    def step(self, td: TensorDictBase) -> TensorDict:
        """Update on one batch. Returns the loss's outputs, detached, and the unclipped `grad_norm`.

        A non-finite loss or gradient changes nothing and raises `FloatingPointError`: at once,
        or within 100 updates when they run compiled on a GPU.
        """
        if type(td) is not TensorDict and not isinstance(td, TensorDictBase):
            raise TypeError(f"A batch is a TensorDict, but got a {type(td).__name__}.")
        return build(self._update(td), _NO_BATCH, {})

    def steps(self, batches: TensorDictBase) -> TensorDict:
        """`step` on `batches[0]`, `batches[1]` and so on. Returns the latest of each output.

        So the terms of a phase that the last update was not in are there too. Compiled, the
        updates are a loop inside the program, which on a GPU is one CUDA graph.
        """
        if not isinstance(batches, TensorDictBase) or not (batches.ndim and len(batches)):
            raise ValueError("steps takes a TensorDict whose first dimension counts the batches.")
        leaves, frame = flatten(batches), frame_of(batches)
        if not all(isinstance(leaf, Tensor) for leaf in leaves.values()):
            return latest(map(self.step, batches.unbind(0)))
        names = frame.names[1:] if frame.names and any(frame.names[1:]) else None
        return self._steps(Stack(leaves, frame._replace(batch_size=frame[0][1:], names=names)))

    def epochs(
        self, batch: TensorDictBase, size: int, epochs: int = 1, *, seq_len: int | None = None
    ) -> TensorDict:
        """`steps` on `minibatches(batch, size, epochs, seq_len=seq_len)`."""
        stacks = minibatch_stacks(batch, size, epochs, ahead=True, seq_len=seq_len)
        return latest(map(self._steps, stacks))

    def replay(self, buffer: ReplayBuffer, updates: int, *, reward_scale: float = 1) -> TensorDict:
        """`steps` on samples of `buffer`, whose `("next", "reward")` is times `reward_scale`.

        A prioritized buffer gets the loss's `td_error` as priorities after each update.
        """
        return latest(self._replay(buffer, whole("updates", updates), reward_scale))

    def scale_lr(self, factor: float) -> None:
        """Set every learning rate to `factor` times what it was when the learner was built."""
        if not factor >= 0:
            raise ValueError(f"factor must be at least 0, but got {factor}.")
        for optimizer, rates in zip(self._update.optimizers, self._first_rates, strict=True):
            groups = optimizer.param_groups
            rates += [float(group["lr"]) for group in groups[len(rates) :]]  # Those added since.
            for group, rate in zip(groups, rates, strict=True):
                if isinstance(group["lr"], Tensor):
                    group["lr"].fill_(rate * factor)
                else:
                    group["lr"] = rate * factor

    def _replay(self, buffer: ReplayBuffer, left: int, reward_scale: float) -> Iterator[TensorDict]:
        while left:
            stacks = buffer.sample_stacks(left)
            for stack in stacks:
                if reward_scale != 1:
                    stack.leaves[_REWARD] = stack.leaves[_REWARD] * reward_scale
                yield self._steps(stack)
                left -= stack.length
            if not stacks:  # Each sample may depend on the update before it.
                yield self._replay_one(buffer, reward_scale)
                left -= 1

    def _replay_one(self, buffer: ReplayBuffer, reward_scale: float) -> TensorDict:
        sample, drawn = buffer.sample(return_info=True)
        if reward_scale != 1:
            write(sample, _REWARD, read(sample, _REWARD) * reward_scale)
        outputs = self.step(sample)
        if buffer.sampler.uses_priorities:
            priorities = _priorities_in(flatten(outputs), self._update.phases.losses)
            buffer.update_priority(drawn["index"], priorities)
        return outputs

    @timed("update")
    def _steps(self, stack: Stack) -> TensorDict:
        # An override of `step` must see every batch.
        if getattr(self.step, "__func__", None) is Learner.step and self._update.can_loop():
            return build(run_updates(self._update, stack), _NO_BATCH, {})
        return latest(map(self.step, stack.unstacked()))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the loss, the optimiser and the target updater, as tensors and JSON values."""
        self._update.raise_if_skipped()
        updater_state = getattr(self.target_updater, "state_dict", dict)
        return copy.deepcopy(
            {
                "updates": self.updates,
                "loss": dict(self.loss.state_dict()),
                "optimizers": [_optimizer_state(each) for each in self._update.optimizers],
                "target_updater": dict(updater_state()),
            }
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over what `state_dict` gave. If it does not fit, raise and change nothing."""
        before = self.state_dict()
        if self._update.adopted and not state.get("target_updater"):
            state = {**state, "target_updater": before["target_updater"]}  # Saved apart, if at all.
        _check_like(state, before | {"optimizers": [None] * len(before["optimizers"])}, "state")
        try:
            self._load(copy.deepcopy(state))
        except Exception:
            self._load(before)
            raise

    def _load(self, state: Mapping[str, Any]) -> None:
        optimizers = self._update.optimizers
        converted = list(map(_to_torch_format, state["optimizers"], optimizers))
        self.loss.load_state_dict(state["loss"])
        for optimizer, saved in zip(optimizers, converted, strict=True):
            optimizer.load_state_dict(saved)
        if hasattr(self.target_updater, "load_state_dict"):
            self.target_updater.load_state_dict(state["target_updater"])
        self.updates = int(state["updates"])


def latest(results: Iterator[TensorDict]) -> TensorDict:
    """The last value of each output among the results of some updates."""
    first = next(results)
    merged: Leaves = {}
    for result in results:
        merged = (merged or flatten(first)) | flatten(result)
    return build(merged, _NO_BATCH, {}) if merged else first


def _check_types(loss: Any, optimizers: Sequence[Any], updater: Any) -> None:
    """Raise for a part that is not what its name says."""
    if not isinstance(loss, nn.Module):
        raise TypeError(f"loss must be an nn.Module, but got a {type(loss).__name__}.")
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(
            f"optimizer must be a torch optimiser or a list of them, but got {optimizers!r}. "
            "Pass, for example, torch.optim.Adam(loss.parameters())."
        )
    if updater is not None and not callable(getattr(updater, "step", None)):
        raise TypeError(f"target_updater needs a step() method, which {updater!r} lacks.")


def _priorities_in(outputs: Leaves, losses: list[LossModule]) -> Tensor:
    """The TD errors among `outputs`: those at the root, or else the mean of the nested ones."""
    keys = [loss.key("priority") for loss in losses if "priority" in loss.default_keys]
    keys.append(("td_error",))
    for key in keys:
        if key in outputs:
            return outputs[key]
    nested = [value for path, value in outputs.items() if any(path[-len(k) :] == k for k in keys)]
    if not nested:
        raise KeyError(
            'A prioritized buffer needs the loss to return "td_error", with a priority for each '
            f"row, but it returns {show(*outputs)}."
        )
    return torch.stack(nested).mean(0)


def _optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    """`optimizer.state_dict()` with strings for keys and lists for tuples."""
    saved = optimizer.state_dict()
    return {
        "type": type(optimizer).__name__,
        "state": {str(index): dict(state) for index, state in saved["state"].items()},
        "param_groups": [
            {
                key: list(value) if isinstance(value, tuple) else value
                for key, value in group.items()
            }
            for group in saved["param_groups"]
        ],
    }


def _to_torch_format(saved: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """The inverse of `_optimizer_state`. Raises unless the state is one of such an optimiser."""
    groups = optimizer.param_groups
    _check_like(
        saved, {"type": None, "state": None, "param_groups": [None] * len(groups)}, "optimizer"
    )
    theirs = saved["type"], [len(group["params"]) for group in saved["param_groups"]]
    ours = type(optimizer).__name__, [len(group["params"]) for group in groups]
    if theirs != ours:
        raise ValueError(
            "The saved optimiser is {} with groups of {} parameters, but this one is {} with {}. "
            "{}".format(*theirs, *ours, _ADVICE)
        )
    parameters = [parameter for group in groups for parameter in group["params"]]
    for index, state in saved["state"].items():
        for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "momentum_buffer"):
            if state.get(name) is not None:
                _check_like(state[name], parameters[int(index)], f"optimizer.state.{index}.{name}")
    return {
        "state": {int(index): dict(state) for index, state in saved["state"].items()},
        "param_groups": [
            {
                key: tuple(new) if isinstance(old.get(key), tuple) else new
                for key, new in group.items()
            }
            for group, old in zip(saved["param_groups"], groups, strict=True)
        ],
    }


def _check_like(saved: Any, expected: Any, name: str) -> None:
    """Raise unless `saved` has the keys, lengths and shapes of `expected`. None fits anything."""
    if isinstance(expected, Mapping):
        keys = set(saved) if isinstance(saved, Mapping) else set()
        if keys != set(expected):
            missing, extra = sorted(set(expected) - keys), sorted(keys - set(expected))
            raise ValueError(f"The saved {name} lacks {missing} and adds {extra}. {_ADVICE}")
        for key, value in expected.items():
            _check_like(saved[key], value, f"{name}.{key}")
    elif isinstance(expected, list | Tensor):
        got, wanted = _describe(saved), _describe(expected)
        if got != wanted:
            raise ValueError(f"The saved {name} is {got}, but {wanted} is needed. {_ADVICE}")


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list) else repr(value)
