"""Conservative Q-learning, continuous or discrete: `rlkit train cql ENV --dataset PATH`."""

from dataclasses import dataclass
from typing import Any

from rlkit.modules import QValueActor, StochasticActor
from rlkit.objectives import CQLLoss, DiscreteCQLLoss
from rlkit.recipes import OfflineValueConfig, learn_from_dataset, policy_width
from rlkit.specs import Categorical
from rlkit.training import Run


@dataclass(kw_only=True)
class Config(OfflineValueConfig):
    """CQL. The defaults depend on the env."""

    algorithm = "cql"
    may_be_zero = (*OfflineValueConfig.may_be_zero, "min_q_weight")
    signed = (*OfflineValueConfig.signed, "lagrange_thresh")

    actor_lr_scale: float = 1 / 3
    """The actor's learning rate as a multiple of lr."""
    min_q_weight: float | None = None
    """The weight of the penalty. By default 5 for continuous actions, and 1 for discrete ones."""
    num_random: int = 10
    """Continuous actions that the penalty draws from each of its three proposals."""
    lagrange_thresh: float | None = None
    """If given, a multiplier holds the penalty of continuous actions at this level."""


_TUNED: dict[str, dict[str, Any]] = {
    "Pendulum": {
        "updates": 8000,
        "reward_scale": 0.3,
        "num_random": 2,
        "actor_lr_scale": 1.0,
    }
}


def defaults(env: Any, **changes: Any) -> Config:
    """The settings that are tuned for `env`, with `changes`."""
    return Config.tuned(env, _TUNED, **changes)


def make_policy(config: Config) -> QValueActor | StochasticActor:
    """An untrained Q-network for discrete actions, or a stochastic actor for continuous ones."""
    spec = config.action_spec
    kind = QValueActor if isinstance(spec, Categorical) else StochasticActor
    return kind(config.make_network(policy_width(spec)), spec, in_keys=config.in_keys)


def train(config: Config) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config) as run:
        actor, threshold = make_policy(config), config.lagrange_thresh
        discrete, weight = isinstance(actor, QValueActor), config.min_q_weight
        if weight is None:
            weight = 1.0 if discrete else 5.0
        options: dict[str, Any] = {"min_q_weight": weight, "gamma": config.gamma}
        if threshold is not None:
            if discrete:
                raise ValueError("lagrange_thresh is for continuous actions. Leave it out.")
            options |= {"with_lagrange": True, "lagrange_thresh": threshold}
        if discrete:
            return learn_from_dataset(run, DiscreteCQLLoss(actor, **options), actor)
        loss = CQLLoss(
            actor, [config.make_critic() for _ in range(2)], num_random=config.num_random, **options
        )
        return learn_from_dataset(run, loss, actor)
