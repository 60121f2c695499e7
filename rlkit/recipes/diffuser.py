"""Decision Diffuser: `rlkit train diffuser --dataset PATH`."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tensordict import TensorDictBase

from rlkit.data import Windows, label_episodes
from rlkit.envs import EnvBase, Transform
from rlkit.modules import (
    AutoregressiveInverseDynamics,
    DecisionDiffuser,
    DiffusionPlanner,
    GaussianDiffusion,
    InverseDynamics,
    TemporalUNet,
)
from rlkit.objectives import DecisionDiffuserLoss, EMAUpdate
from rlkit.recipes import OfflineConfig, Transitions, load_policy, plot_plans
from rlkit.specs import Bounded, action_bounds
from rlkit.training import Callback, Learner, Run

_INVERSES = {"regression": InverseDynamics, "autoregressive": AutoregressiveInverseDynamics}
_SMALL: dict[str, Any] = {
    "updates": 3000, "batch_size": 128, "lr": 5e-3, "anneal_lr": True, "widths": (16, 32),
    "kernel_size": 3, "context_dim": 32, "padding": "none", "ema_decay": 0.99, "compile": False,
    "hidden_sizes": (64, 64), "horizon": 4, "stride": 4, "next_weight": 4.0, "gamma": 0.98,
    "truncation": "extend", "sample_steps": 4, "target_return": 1.0,
}  # fmt: skip
# The ring task is a question to the planner, which no size of data could tell.
_RING = {
    "hidden_sizes": (32, 32), "horizon": 6, "stride": 10, "replan_every": 50, "next_weight": 1.0,
    "labels": ("constraint",), "satisfy": (0, 1), "guidance": 2.5, "sample_steps": 20,
    "updates": 10_000, "batch_size": 256, "lr": 1.2e-2, "widths": (32,), "kernel_size": 5,
    "context_dim": 48, "octaves": 2, "focus": 0.12, "condition_dropout": 0.4,
}  # fmt: skip


@dataclass(kw_only=True)
class Config(OfflineConfig):
    """Decision Diffuser. The defaults depend on the dataset."""

    algorithm = "diffuser"
    action_kinds = ("continuous",)
    # These are not settings here: states are vectors, and are always scaled to [-1, 1].
    channels: ClassVar[tuple[int, ...]] = ()  # type: ignore[misc]
    normalize_observations: ClassVar[bool] = True  # type: ignore[misc]

    curve_points: int = 5
    batch_size: int = 64
    """Windows in each update."""
    lr: float = 2e-4
    """Adam's learning rate."""
    hidden_sizes: tuple[int, ...] = (256, 256)
    """The hidden layers of the inverse model."""
    inverse: Literal["regression", "autoregressive"] = "regression"
    """The kind of inverse model."""
    horizon: int = 32
    """The rows of a plan: a multiple of 2 ** (len(widths) - 1)."""
    stride: int = 1
    """Env steps from one row to the next."""
    history: int = 0
    """The rows of a plan that hold past states."""
    padding: Literal["none", "hold", "ignore"] = "hold"
    """Windows that outlast their episode are not drawn, hold its last state, or are masked."""
    widths: tuple[int, ...] = (64, 128, 256)
    """The channels at each level of the U-Net."""
    kernel_size: int = 5
    """The rows that a convolution sees."""
    octaves: int = 0
    """The frequencies at which the U-Net also sees each feature's sine and cosine."""
    context_dim: int = 64
    """The width of the embedding of the conditions."""
    diffusion_steps: int = 100
    """The length of the full chain."""
    prediction: Literal["noise", "velocity"] = "velocity"
    """What the U-Net predicts."""
    condition_dropout: float = 0.25
    """How often a window loses its labels."""
    focus: float | None = None
    """The share of the chain around which most noise levels are drawn. None draws uniformly."""
    next_weight: float = 1.0
    """The weight of the row that decides the action."""
    ema_decay: float = 0.995
    """The decay of the average of weights that acts."""

    labels: tuple[Literal["return_to_go", "cost_to_go", "constraint"], ...] = ("return_to_go",)
    """What the model is conditioned on."""
    gamma: float = 0.99
    """The discount of the return and cost labels, and of the estimated return."""
    truncation: Literal["stop", "extend"] = "stop"
    """Whether those labels stop at a time limit, or go on at the mean of the steps left."""
    termination_reward: float = 0.0
    """Added to the reward of a terminal step."""
    cost_limits: tuple[float, ...] = ()
    """Make the constraint label from episodes' costs: the first limit kept to, or else the last."""
    num_constraints: int = 2
    """Without cost_limits, the width of the dataset's own one-hot "constraint"."""

    target_return: float | None = 0.9
    """The return to ask for, from 0 (the lowest in the data) to 1 (the highest)."""
    target_cost: float | None = 0.0
    """The cost to ask for, on the same scale."""
    satisfy: tuple[int, ...] = ()
    """The constraints, from 0, that plans should all meet."""
    avoid: tuple[int, ...] = ()
    """The constraints that they should break."""
    guidance: float = 1.2
    """The weight of each condition. 1 is plain conditional sampling."""
    temperature: float = 0.5
    """A factor on the standard deviation of the sampler's noise."""
    sample_steps: int | None = 20
    """DDIM steps for a plan. None takes the full ancestral chain."""
    warm_steps: int | None = None
    """Start from the last plan, and take only this many of those steps."""
    replan_every: int = 1
    """The env steps for which a plan is followed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("num_constraints")
        if self.frame_stack > 1:
            raise ValueError(
                "A plan holds earlier states by itself: use --history, not --frame-stack."
            )

    @classmethod
    def presets_by_size(cls, size: str) -> dict[str, Any]:
        """A small model that trains in minutes, for small data."""
        return dict(_SMALL) if size == "small" else {}

    def make_transforms(self, env: EnvBase) -> list[Transform]:
        """None for bounded real actions, which the inverse model scales by itself."""
        spec = env.action_spec
        if isinstance(spec, Bounded) and spec.dtype.is_floating_point:
            low, high = action_bounds(spec)
            if ((high - low).isfinite() & (high > low)).all():
                return []
        return super().make_transforms(env)

    def schedule_lr(self, learner: Learner, remaining: float) -> None:
        """The learning rate decays in the second half of the run only."""
        super().schedule_lr(learner, min(1, 2 * remaining))

    @property
    def label_sizes(self) -> dict[str, int]:
        """The width of each label in `labels`."""
        classes = len(self.cost_limits) + 1 if self.cost_limits else self.num_constraints
        return {name: classes if name == "constraint" else 1 for name in self.labels}


def defaults(env: Any = "", **changes: Any) -> Config:
    """The settings that suit the `dataset` among `changes`, with those changes."""
    return Config.tuned(env, {"Ring": _RING}, **changes)


def make_model(config: Config) -> DecisionDiffuser:
    """An untrained model for the env."""
    specs = list(config.observation_specs.values())
    if len(specs) != 1 or len(specs[0].shape) != 1 or not specs[0].dtype.is_floating_point:
        raise ValueError(
            f"diffuser plans over one vector of real numbers, but {config.env or 'the dataset'} "
            f"observes {specs}."
        )
    size, inverse = specs[0].shape[0], _INVERSES[config.inverse]
    return DecisionDiffuser(
        TemporalUNet(
            size,
            config.widths,
            context_dim=config.context_dim,
            kernel_size=config.kernel_size,
            octaves=config.octaves,
        ),
        inverse(size, config.action_spec, config.hidden_sizes),
        horizon=config.horizon,
        stride=config.stride,
        history=config.history,
        labels=config.label_sizes,
        diffusion=GaussianDiffusion(config.diffusion_steps, prediction=config.prediction),
    )


def make_policy(config: Config, model: DecisionDiffuser | None = None) -> DiffusionPlanner:
    """The planner that the settings describe, by default with an untrained model."""
    classes = range(config.label_sizes.get("constraint", 0))
    if odd := [index for index in (*config.satisfy, *config.avoid) if index not in classes]:
        raise ValueError(
            f"There is no constraint {odd[0]}: the model has {len(classes)}, counted from 0. See "
            "--labels, --cost-limits and --num-constraints."
        )

    for flag, label in ("cost_limits", "constraint"), ("target_cost", "cost_to_go"):
        if getattr(config, flag) and label not in config.labels:
            raise ValueError(f"{flag} would change nothing, since {label} is not among --labels.")

    def one_hot(indices: tuple[int, ...]) -> list[dict[str, Any]]:
        return [{"constraint": [index == each for each in classes]} for index in indices]

    targets = {"return_to_go": config.target_return, "cost_to_go": config.target_cost}
    for name, value in targets.items():
        if value is not None and not -1 <= value <= 2:
            problem = (
                f"A {name} of {value} is far beyond the data. Targets are not in the env's units: "
                "they run from 0, the lowest in the data, to 1, the highest."
            )
            if config.stored_specs is None and not config.resume:
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=2)  # A run that was stored so must still open.
    wanted: list[dict[str, Any]] = [
        {name: value}
        for name, value in targets.items()
        if name in config.labels and value is not None
    ]
    return DiffusionPlanner(
        make_model(config) if model is None else model,
        wanted + one_hot(config.satisfy),
        negate=one_hot(config.avoid),
        guidance=config.guidance,
        temperature=config.temperature,
        steps=config.sample_steps,
        warm_steps=config.warm_steps,
        replan_every=config.replan_every,
        in_key=config.in_keys[0],
    )


def labelled(config: Config, transitions: Transitions) -> TensorDictBase:
    """The columns of a dataset that the loss reads, not copied, with the labels."""
    key = config.in_keys[0]
    data = label_episodes(
        transitions.dataset,
        gamma=config.gamma,
        truncation=config.truncation,
        termination_reward=config.termination_reward,
        cost_limits=config.cost_limits,
    )
    if missing := [name for name in config.labels if name not in data]:
        raise ValueError(
            f'The dataset gives no {missing[0]}. Costs come from its ("next", "cost"), and '
            'constraints from its one-hot "constraint" or from --cost-limits. Or change --labels.'
        )
    met = data["constraint"].any(0).reshape(-1).tolist() if "constraint" in config.labels else []
    for index, seen in enumerate(met):
        if not seen and index in (*config.satisfy, *config.avoid):
            raise ValueError(
                f"No episode of the dataset has constraint {index}, so the model cannot learn it. "
                "Collect such episodes, or change --cost-limits."
            )
    data = data.select(key, ("next", *key), ("next", "done"), *config.labels)
    data["action"] = transitions.column(("action",)).reshape(len(data), -1)
    return data


def train(config: Config, callback: Callback | None = None) -> dict[str, Any]:
    """Train, fill the run folder, draw plans.png if there is an env, and return the summary."""
    with Run(config, callback=callback) as run:
        model, key = make_model(config), config.in_keys[0]
        transitions = config.load_transitions()
        data = labelled(config, transitions)
        model.fit(data, key)
        windows = Windows(
            data,
            model.slice_len,
            config.batch_size,
            pad=config.padding != "none",
            history=model.history,
            stride=model.stride,
            observation_key=key,
        )
        loss = DecisionDiffuserLoss(
            model.to(config.device),
            condition_dropout=config.condition_dropout,
            next_weight=config.next_weight,
            focus=config.focus,
            padding=None if config.padding == "none" else config.padding,
        ).set_keys(observation=key)
        average = EMAUpdate(loss, decay=config.ema_decay)
        learner = config.make_learner(loss, max_grad_norm=1.0, target_updater=average)
        planner = make_policy(config, loss.ema_model)

        run.note_longest(transitions.longest())
        parts = {"windows": windows, "dataset": transitions}
        for _ in run.updates(config.updates, learner, config.acting(planner), **parts):
            config.schedule_lr(learner, run.remaining)
            run.log(learner.step(transitions.transformed(windows.sample()).to(config.device)))
        summary = config.finish(run, transitions)
        if config.keep_best:  # The picture is of the policy that was kept.
            kept = load_policy(run.folder, device=config.device)[0].modules()
            planner = next(part for part in kept if isinstance(part, DiffusionPlanner))
        if config.env:
            plot_plans(config, planner, run.folder / "plans.png")
        return summary
