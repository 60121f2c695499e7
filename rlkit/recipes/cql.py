"""Conservative Q-learning, continuous or discrete: `rlkit train cql --dataset PATH`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from rlkit.modules import QValueActor, StochasticActor
from rlkit.objectives import CQLLoss, DiscreteCQLLoss, SoftUpdate
from rlkit.recipes import OfflineValueConfig, policy_width
from rlkit.specs import Categorical
from rlkit.training import Callback, Run


@dataclass(kw_only=True)
class Config(OfflineValueConfig):
    """CQL. The defaults depend on the dataset."""

    algorithm = "cql"
    size_presets: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {"num_random": 2, "actor_lr_scale": 1.0, "min_q_weight": 1.0},
        "medium": {"num_random": 2},
    }

    actor_lr_scale: float = 1 / 3
    """The actor's learning rate as a multiple of lr."""
    min_q_weight: float | None = None
    """The weight of the penalty. By default 5 for continuous actions, and 1 for discrete ones."""
    num_random: int = 10
    """Continuous actions that the penalty draws from each of its three proposals."""
    lagrange_thresh: float | None = None
    """If given, a multiplier holds the penalty of continuous actions at this level."""


def defaults(env: Any = "", **changes: Any) -> Config:
    """The settings that suit the `dataset` among `changes`, with those changes."""
    return Config.tuned(env, {}, **changes)


def make_policy(config: Config) -> QValueActor | StochasticActor:
    """An untrained Q-network for discrete actions, or a stochastic actor for continuous ones."""
    spec = config.action_spec
    kind = QValueActor if isinstance(spec, Categorical) else StochasticActor
    return kind(config.make_network(policy_width(spec)), spec, in_keys=config.in_keys)


def make_loss(config: Config, actor: QValueActor | StochasticActor) -> CQLLoss | DiscreteCQLLoss:
    """The loss for that kind of actor. A continuous one gets two critics."""
    weight, threshold = config.min_q_weight, config.lagrange_thresh
    if isinstance(actor, QValueActor):
        if threshold is not None:
            raise ValueError("lagrange_thresh is for continuous actions. Leave it out.")
        weight = 1.0 if weight is None else weight
        return DiscreteCQLLoss(actor, min_q_weight=weight, gamma=config.gamma)
    lagrange: dict[str, Any] = {}
    if threshold is not None:
        lagrange = {"with_lagrange": True, "lagrange_thresh": threshold}
    return CQLLoss(
        actor,
        [config.make_critic() for _ in range(2)],
        min_q_weight=5.0 if weight is None else weight,
        num_random=config.num_random,
        gamma=config.gamma,
        **lagrange,
    )


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder and return its summary."""
    with Run(config, callback=callback) as run:
        actor = make_policy(config)
        data = config.load_transitions()
        loss = make_loss(config, actor)
        config.standardize(data, loss)
        learner = config.make_learner(loss, target_updater=SoftUpdate(loss, tau=config.tau))
        batches = config.make_batches(data)

        run.note_longest(data.longest())
        acting = config.acting(actor)
        for count in run.turns(config.updates, config.turn_size, learner, acting, dataset=data):
            config.schedule_lr(learner, run.remaining)
            run.log(learner.steps(batches(count)))
        return config.finish(run, data)
