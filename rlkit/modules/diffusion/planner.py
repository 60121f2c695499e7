"""Acting by planning with a Decision Diffuser."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlkit._keys import Key, KeyPath, show, to_path
from rlkit._numbers import whole
from rlkit._tensordicts import align, read
from rlkit.modules.actions import suffixed
from rlkit.modules.diffusion.gaussian import WarmStart
from rlkit.modules.diffusion.model import Condition, DecisionDiffuser, Query
from rlkit.modules.operators import key_list
from rlkit.modules.schedulable import Schedulable


class DiffusionPlanner(Schedulable, TensorDictModuleBase):
    """A policy that draws a plan, and takes the action that leads to its next row.

    It writes the action and `("next", "plan")`, `[*batch, horizon, state_dim]` in the env's units.
    Plans are random under every interaction type: `temperature=0` makes them deterministic. Its
    `state_dict` is the model's alone, so a saved planner can be loaded with other settings.

    Args:
        model: Usually `loss.ema_model`.
        conditions: What plans should all satisfy (AND), as in `[{"return_to_go": 0.9}]`. Values
            run from 0, the lowest in the data, to 1, the highest.
        negate: What they should avoid (NOT).
        guidance: The weight of each condition. 1 is plain conditional sampling, and 0 ignores them.
        temperature: Scales the standard deviation of the sampler's noise.
        steps: Denoising steps by DDIM. By default, the full ancestral chain.
        eta: Overrides the noise that steps add, from 0 (DDIM) to 1 (ancestral).
        warm_steps: Start from the last plan, and take only this many of the steps. An env whose
            `is_init` is set takes them all.
        replan_every: Follow each plan for this many steps, steering back to it from wherever the
            env goes. An env whose `is_init` is set gets a new one.
        pins: For rows of the plan, the keys of the states to hold them at, as in `{-1: "goal"}`.
            Train with the same rows in the loss's `pins`.
        plan_key: Where the plan is kept. Past states and its age are kept beside it.

    >>> from rlkit.envs import PendulumEnv
    >>> from rlkit.modules import InverseDynamics, TemporalUNet
    >>> env = PendulumEnv(batch_size=4)
    >>> inverse = InverseDynamics(3, env.action_spec, [8])
    >>> model = DecisionDiffuser(TemporalUNet(3, [8]), inverse, horizon=6)
    >>> env.rollout(2, DiffusionPlanner(model, steps=3))["next", "plan"].shape
    torch.Size([4, 2, 6, 3])
    """

    guidance: Tensor
    temperature: Tensor
    replan_every: int
    _values: Tensor
    _given: Tensor
    _signs: Tensor
    _graph_ignore = ("_asked",)  # Plans follow the three tensors above.

    def __init__(
        self,
        model: DecisionDiffuser,
        conditions: Sequence[Condition] = (),
        *,
        negate: Sequence[Condition] = (),
        guidance: float = 1.2,
        temperature: float = 0.5,
        steps: int | None = None,
        eta: float | None = None,
        warm_steps: int | None = None,
        replan_every: int = 1,
        pins: Mapping[int, Key] | None = None,
        in_key: Key = "observation",
        action_key: Key | None = None,
        plan_key: Key = "plan",
    ) -> None:
        super().__init__()
        if not isinstance(model, DecisionDiffuser):
            raise TypeError(f"model must be a DecisionDiffuser, but got a {type(model).__name__}.")
        chain = len(model.diffusion.levels(steps))
        if warm_steps is not None and (warm_steps := whole("warm_steps", warm_steps)) > chain:
            raise ValueError(f"warm_steps is {warm_steps}, but the chain has {chain} steps.")
        self.model, self.steps, self.eta, self.warm_steps = model, steps, eta, warm_steps
        self.register_constants(
            replan_every=whole("replan_every", replan_every),
            pins=pins,
            in_key=in_key,
            action_key=action_key,
            plan_key=plan_key,
        )
        if eta is not None and not 0 <= eta <= 1:
            raise ValueError(f"eta must be from 0 to 1, but got {eta}.")
        if self.replan_every > model.slice_len:
            raise ValueError(
                f"replan_every is {replan_every}, but a plan covers {model.slice_len} steps."
            )
        self._pins = {model.row(row): to_path(key) for row, key in (pins or {}).items()}
        if len(self._pins) < len(pins or {}):
            raise ValueError(f"pins names one row twice: {pins}.")
        self.register_settings(guidance=guidance, temperature=temperature)
        for name in ("guidance", "temperature"):
            self.register_buffer(name, getattr(self, name).to(model.change_scale), persistent=False)
        self.ask(conditions, negate=negate)

        self._in, self._plan = to_path(in_key), to_path(plan_key)
        self._action = to_path(action_key or model.inverse.action_key)
        self._past, self._age = suffixed(self._plan, "_past"), suffixed(self._plan, "_age")
        carried = [self._plan]
        if model.history:
            carried.append(self._past)
        if self.replan_every > 1:
            carried.append(self._age)
        self.in_keys = key_list([self._in, *self._pins.values(), *carried, "is_init"])
        self.out_keys = key_list([self._action, *[("next", *key) for key in carried]])

    def ask(
        self, conditions: Sequence[Condition] = (), *, negate: Sequence[Condition] = ()
    ) -> Self:
        """Replace the conditions, as assigning to `conditions` or `negate` does."""
        like = self.model.change_scale
        values, given, signs = self.model.labels.query(conditions, negate)
        self.register_buffer("_values", values.to(like), persistent=False)
        self.register_buffer("_given", given.to(like.device), persistent=False)
        self.register_buffer("_signs", signs.to(like), persistent=False)
        self._asked = list(conditions), list(negate)
        return self

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """What plans should all satisfy."""
        return tuple(self._asked[0])

    @conditions.setter
    def conditions(self, conditions: Sequence[Condition]) -> None:
        self.ask(conditions, negate=self.negate)

    @property
    def negate(self) -> tuple[Condition, ...]:
        """What they should avoid."""
        return tuple(self._asked[1])

    @negate.setter
    def negate(self, negate: Sequence[Condition]) -> None:
        self.ask(self.conditions, negate=negate)

    @torch.no_grad()
    def forward(self, td: TensorDictBase) -> TensorDictBase:
        model, now = self.model, self.model.history
        batch = read(td, self._in).shape[:-1]
        state = self._rows(td, self._in, batch)
        running = torch.ones(batch, dtype=torch.bool, device=state.device)
        if (is_init := td.get("is_init", None)) is not None:
            is_init = is_init.squeeze(-1) if is_init.ndim > td.ndim else is_init
            running = running & ~align(is_init, running)
        running = running.reshape(-1)
        known, pinned = self._known(td, state, running, batch)

        last, warm, due, age = None, None, None, torch.ones_like(running, dtype=torch.int64)
        if td.get(self._plan, None) is not None:
            last = self._rows(td, self._plan, batch, model.horizon)
            if self.replan_every > 1:
                age = read(td, self._age).reshape(-1)
                due = ~running | (age >= self.replan_every)
            if self.warm_steps is not None:
                warm = WarmStart(self._later(model.states(last), age), running, self.warm_steps)
        query, scaled = Query(self._values, self._given, self._signs), model.states(known)
        plan = model.diffusion.sample(
            model.guided(query, scaled[:, now], pinned, self.guidance),
            scaled,
            pinned.unsqueeze(-1),
            steps=self.steps,
            eta=self.eta,
            temperature=self.temperature,
            warm=warm,
            wanted=due,
        )
        plan = known.where(pinned.unsqueeze(-1), model.states.invert(plan))
        if last is None or due is None:
            age, target = torch.zeros_like(age), plan[:, now + 1]
        else:
            plan, age = plan.where(align(due, plan), last), age.masked_fill(due, 0)
            target = self._aim(plan, age)

        action = model.inverse(*model.transition(scaled[:, now], model.states(target)))
        if self.replan_every > 1:
            td.set(("next", *self._age), (age + 1).reshape(*batch, 1))
        td.set(("next", *self._plan), plan.reshape(*batch, *plan.shape[1:]))
        return td.set(self._action, action.reshape(*batch, action.shape[-1]))

    def _known(
        self, td: TensorDictBase, state: Tensor, running: Tensor, batch: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """The states to pin and which rows they fill. It also passes the past on."""
        model, now = self.model, self.model.history
        rows = {now: state} | {row: self._rows(td, key, batch) for row, key in self._pins.items()}
        if now:
            # Before an episode's start, the past is its first state, as in `Windows`.
            past = state.unsqueeze(1).expand(-1, now * model.stride, -1)
            if td.get(self._past, None) is not None:
                stored = self._rows(td, self._past, batch, past.shape[1])
                past = stored.where(align(running, past), past)
            rows |= dict(enumerate(past[:, :: model.stride].unbind(1)))
            past = torch.cat([past[:, 1:], state.unsqueeze(1)], 1)
            td.set(("next", *self._past), past.reshape(*batch, *past.shape[1:]))
        known = torch.stack([rows.get(row, state) for row in range(model.horizon)], 1)
        flags = [torch.full_like(running, row in rows) for row in range(model.horizon)]
        return known, torch.stack(flags, 1)

    def _aim(self, plan: Tensor, age: Tensor) -> Tensor:
        """The planned state one stride from now. Past the plan's end, its last leg goes on.

        Holding the last row would give the inverse model two states less than a stride apart.
        """
        model = self.model
        ahead = age + (model.history + 1) * model.stride
        row = (ahead // model.stride).clamp_max(model.horizon - 2)
        index = row.reshape(-1, 1, 1).expand(-1, 1, model.state_dim)
        before, after = plan.gather(1, index)[:, 0], plan.gather(1, index + 1)[:, 0]
        share = (ahead - row * model.stride).to(plan.dtype) / model.stride
        return before.lerp(after, share.unsqueeze(-1))

    def _later(self, plan: Tensor, steps: Tensor) -> Tensor:
        """`plan` after `steps[B]` env steps: straight between rows, and held at its end."""
        stride, horizon = self.model.stride, self.model.horizon
        rows = (steps // stride).unsqueeze(-1) + torch.arange(horizon, device=plan.device)
        before, after = (
            plan.gather(1, index.clamp_max(horizon - 1).unsqueeze(-1).expand_as(plan))
            for index in (rows, rows + 1)
        )
        return before.lerp(after, align((steps % stride).to(plan.dtype) / stride, plan))

    def _rows(self, td: TensorDictBase, key: KeyPath, batch: torch.Size, *lead: int) -> Tensor:
        """The states at `key`, with one batch dimension."""
        value, tail = read(td, key), (*lead, self.model.state_dim)
        if value.shape != (*batch, *tail):
            raise ValueError(
                f"{show(key)} has shape {tuple(value.shape)}, but the planner needs "
                f"{(*batch, *tail)}: the model's states have {tail[-1]} features."
            )
        return value.reshape(-1, *tail).to(self.model.change_scale.dtype)
