"""Implicit Q-learning, continuous or discrete: `rlkit train iql --dataset PATH`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tensordict import TensorDictBase
from torch import Tensor, nn

from rlkit.modules import StochasticActor, ValueOperator
from rlkit.objectives import IQLLoss, SoftUpdate
from rlkit.recipes import OfflineValueConfig, policy_width
from rlkit.specs import Bounded
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(OfflineValueConfig):
    """IQL. The defaults depend on the dataset."""

    algorithm = "iql"
    size_presets: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {"expectile": 0.8, "temperature": 10.0},
        "medium": {"expectile": 0.8},
    }

    anneal_lr: bool = True
    """Let the learning rates decay linearly to zero."""
    expectile: float = 0.7
    """Which expectile of Q the state's value is. Nearer to 1 is nearer to the best action."""
    temperature: float = 3.0
    """The factor on advantages before they weight the imitation. 0 is behaviour cloning."""


def defaults(env: Any = "", **changes: Any) -> Config:
    """The settings that suit the `dataset` among `changes`, with those changes."""
    return Config.tuned(env, {}, **changes)


class WithinBounds(nn.Module):
    """Passes the outputs of `net` through a tanh that spans the bounds of `spec`."""

    low: Tensor
    high: Tensor

    def __init__(self, net: nn.Module, spec: Bounded) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("low", spec.low.flatten(), persistent=False)
        self.register_buffer("high", spec.high.flatten(), persistent=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.low.lerp(self.high, (1 + self.net(*inputs).tanh()) / 2)


class ClippedActor(StochasticActor):
    """Keeps the samples of a Gaussian within the bounds when it acts. Losses see the Gaussian."""

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        (spec,) = self.action_specs.values()
        td = super().forward(td)
        return td.set("action", spec.project(td["action"]))


def make_policy(config: Config) -> StochasticActor:
    """An untrained actor. A continuous one is a Gaussian whose mean a tanh keeps within bounds."""
    spec, keys = config.action_spec, config.in_keys
    net = config.make_network(policy_width(spec, log_std=False))
    if not isinstance(spec, Bounded):
        return StochasticActor(net, spec, in_keys=keys)
    # Under a tanh-Normal, stored actions on the bounds would outweigh all others.
    return ClippedActor(WithinBounds(net, spec), spec, "normal", in_keys=keys, log_std_init=0.0)


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run:
        actor = make_policy(config)
        critics = [config.make_critic() for _ in range(2)]
        value = ValueOperator(config.make_network(1, layer_norm=config.layer_norm), config.in_keys)
        data = config.load_transitions()
        loss = IQLLoss(
            actor,
            critics,
            value,
            expectile=config.expectile,
            temperature=config.temperature,
            gamma=config.gamma,
        )
        config.standardize(data, loss)
        learner = config.make_learner(loss, target_updater=SoftUpdate(loss, tau=config.tau))
        batches = config.make_batches(data)

        run.note_longest(data.longest())
        acting = config.acting(actor)
        for count in run.turns(config.updates, config.turn_size, learner, acting, dataset=data):
            config.schedule_lr(learner, run.remaining)
            run.log(learner.steps(batches(count)))
        return config.finish(run, data)
