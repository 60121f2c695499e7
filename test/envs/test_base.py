import copy
import math

import pytest
import torch
from tensordict import TensorDict

from rlkit.envs import DoneGroup, EnvBase, SerialEnv, StepCounter, TransformedEnv, check_env_specs
from rlkit.specs import Bounded, Categorical, Composite, Unbounded
from rlkit.testing import CountingEnv, assert_same


def column(data, *key):
    return data[key].squeeze(-1).tolist()


class Scripted(EnvBase):
    """Returns what a sound env would, changed by `changes`. None removes a key."""

    def __init__(self, changes=(), action_spec=None, **options):
        super().__init__(Unbounded(2), action_spec or Bounded(-1.0, 1.0, 1), **options)
        self.changes = dict(changes)

    def _reset(self, mask):
        return {"observation": torch.zeros(*self.batch_size, 2)}

    def _step(self, td):
        outputs = {**self._reset(None), "reward": 0.0, **self.changes}
        return {key: value for key, value in outputs.items() if value is not None}


class InPlace(EnvBase):
    """Changes its state in place, returns it as it is, and ignores the mask."""

    def __init__(self, batch_size=(2,)):
        super().__init__(Unbounded(1), Bounded(0.0, 1.0, 1), batch_size=batch_size)
        self.register_state("x", Unbounded(1))

    def _reset(self, mask):
        return {"observation": self.x.zero_()}

    def _step(self, td):
        td["action"].zero_()
        return {"observation": self.x.add_(1), "reward": self.x, "done": self.x >= 4}


def team(**options):
    spec = Composite(team=Composite(x=Unbounded((3, 1)), shape=(3,)))
    return CountingEnv(3, observation_spec=spec, **{"done_groups": ["team"], **options})


def test_the_next_observation_is_the_true_one_and_each_episode_starts_from_its_reset():
    data = CountingEnv(3, start=7).rollout(6, break_when_any_done=False)
    assert column(data, "observation") == [7, 8, 9] * 2
    assert column(data, "next", "observation") == [8, 9, 10] * 2
    assert column(data, "is_init") == [True, False, False] * 2
    assert data.names == ["time"]


def test_a_rollout_stops_at_the_first_end_even_after_many_chunks():
    assert len(CountingEnv(300).rollout(10**9)) == 300


def test_step_never_resets_and_step_and_maybe_reset_does():
    env = CountingEnv(1)
    td = env.step(env.rand_action(env.reset()))
    assert env.step(td.exclude("next"))["next", "observation"] == 2
    td, root = env.step_and_maybe_reset(env.rand_action(env.reset()))
    assert (td["next", "observation"], root["observation"], root["is_init"]) == (1, 0, True)


def test_a_partial_reset_touches_only_its_rows():
    env = InPlace()
    td = env.reset()
    for _ in range(3):
        _, td = env.step_and_maybe_reset(env.rand_action(td))
    td = env.reset(torch.tensor([True, False]))
    assert (column(td, "observation"), column(td, "is_init")) == ([0, 3], [True, False])
    assert column(env.step(env.rand_action(td)), "next", "observation") == [1, 4]


def test_results_belong_to_the_caller():
    env = InPlace(())
    first = env.reset()
    stepped = env.step(first.clone().set("action", torch.ones(1)))
    assert (first["observation"], stepped["action"]) == (0, 1)
    stepped["next", "observation"].fill_(100)
    assert env.step(env.rand_action())["next", "observation"] == 2
    assert column(env.rollout(9), "next", "reward") == [1, 2, 3, 4]


def test_a_policy_may_reuse_its_tensors():
    calls = torch.zeros(())
    policy = lambda td: td.update({"action": torch.tensor(0), "calls": calls.add_(1)})  # noqa: E731
    assert CountingEnv(3).rollout(3, policy)["calls"].tolist() == [1, 2, 3]


def test_a_policy_that_works_in_place_changes_no_transition():
    def policy(td):
        td["observation"].mul_(100)
        return td.set("action", torch.tensor(0))

    data = CountingEnv(3).rollout(3, policy)
    assert (column(data, "observation"), column(data, "next", "observation")) == (
        [0, 1, 2],
        [1, 2, 3],
    )


def test_what_a_policy_writes_under_next_is_carried_and_zeroed():
    def policy(td):
        return td.update(
            {"action": torch.tensor(0), ("next", "h"): td.get("h", torch.zeros(1)) + 1}
        )

    env = CountingEnv(3)
    data = env.rollout(5, policy, break_when_any_done=False)
    assert (column(data, "h"), column(data, "next", "h")) == ([0, 1, 2, 0, 1], [1, 2, 3, 1, 2])
    td, seen = env.reset(), []
    for _ in range(4):
        _, td = env.step_and_maybe_reset(policy(td))
        seen.append(td["h"].item())
    assert seen == [1, 2, 0, 1]


def test_members_stay_ended_and_the_root_ends_with_the_last():
    data = team(root_flags=False).rollout(4, break_when_any_done=False)
    assert column(data, "next", "team", "terminated") == [
        [0, 0, 1],
        [0, 1, 1],
        [1, 1, 1],
        [0, 0, 1],
    ]
    assert column(data, "team", "active") == [[1, 1, 1], [1, 1, 0], [1, 0, 0], [1, 1, 1]]
    assert column(data, "next", "terminated") == [0, 0, 1, 0]
    assert not data["next", "truncated"].any()


def test_a_time_limit_flows_down_to_the_members_that_still_run():
    last = TransformedEnv(team(root_flags=False), StepCounter(1)).rollout(5)[-1]
    assert column(last, "next", "team", "truncated") == [True, True, False]
    assert column(last, "next", "team", "terminated") == [False, False, True]


def test_only_the_root_ends_an_env_that_reports_root_flags():
    env = Scripted({("pair", "done"): True, "truncated": False}, done_groups=["pair"])
    assert len(env.rollout(4)) == 4


def test_flags_of_a_group_take_any_names():
    data = team(done_groups=[DoneGroup("team", terminated="dead", active="alive")]).rollout(3)
    assert set(data["next", "team"].keys()) == {"x", "dead", "done", "truncated", "alive"}


def test_seeds_repeat_and_unseeded_envs_differ():
    def lengths(seed):
        env = CountingEnv((1, 9), batch_size=(4,))
        if seed is not None:
            env.set_seed(seed)
        return env.rollout(30, break_when_any_done=False)["next", "done"]

    assert lengths(1).equal(lengths(1))
    assert not lengths(1).equal(lengths(2))
    assert not lengths(None).equal(lengths(None))


@pytest.mark.parametrize("batched", [lambda make: make(), lambda make: SerialEnv(2, make)])
def test_a_restored_env_goes_on_as_the_saved_one_does(batched):
    def make():
        spec = Composite(team=Composite(x=Unbounded((3, 1)), shape=(3,)))
        env = CountingEnv((3, 6), observation_spec=spec, done_groups=["team"], echo=True)
        return TransformedEnv(env, StepCounter(5))

    def play(env, steps):
        return torch.stack(
            [env.step_and_maybe_reset(env.rand_action())[0] for _ in range(steps)], -1
        )

    env, other = batched(make), batched(make)
    env.reset(seed=3)
    play(env, 7)
    other.load_state_dict(copy.deepcopy(env.state_dict()))
    assert_same(play(other, 20), play(env, 20))


def test_state_of_another_batch_is_refused():
    with pytest.raises(ValueError, match=r"\(3,\)"):
        CountingEnv(batch_size=(2,)).load_state_dict(CountingEnv(batch_size=(3,)).state_dict())


def test_state_moves_with_the_env():
    env = TransformedEnv(team(batch_size=(2,)), StepCounter(3)).to("meta")
    _, root = env.step_and_maybe_reset(env.rand_action(env.reset()))
    assert all(value.is_meta for value in root.values(True, True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": torch.zeros(3)}, r'"reward" from Scripted._step has shape \(3,\).*unsqueeze'),
        ({"observation": torch.zeros(2)}, r"shape \(2,\) but its spec asks for \(3, 2\)"),
        ({"observation": torch.zeros(3, 2).double()}, "float64"),
        ({"terminated": torch.zeros(3, 1)}, "torch.bool"),
        ({"reward": None}, 'no "reward"'),
        ({"extra": torch.zeros(3)}, '"extra", which its specs do not list'),
        ({"reward": torch.tensor([[0.0], [math.inf], [0.0]])}, '"reward".* inf in env 1'),
        ({"observation": torch.full((3, 2), math.nan)}, '"observation".* not finite'),
    ],
)
def test_outputs_that_contradict_the_specs_are_refused(changes, message):
    with pytest.raises((ValueError, KeyError), match=message):
        Scripted(changes, batch_size=(3,)).rollout(1)


@pytest.mark.parametrize(
    "wrap", [lambda make: make(batch_size=(2,)), lambda make: SerialEnv(2, make)]
)
@pytest.mark.parametrize(
    ("spec", "action", "message"),
    [
        (Bounded(-1.0, 1.0, 1), torch.zeros(2), r"shape \(2,\) but the env asks for \(2, 1\)"),
        (Bounded(-1.0, 1.0, 1), torch.tensor([[0.0], [1.5]]), "holds 1.5.*ClipAction"),
        (Bounded(-1.0, 1.0, 1), torch.full((2, 1), math.nan), "not finite"),
        (Unbounded(1), torch.full((2, 1), math.inf), "not finite"),
        (Categorical(2), torch.tensor([0, 2]), "holds 2"),
        (Categorical(2), torch.tensor([0.0, 0.9]), "whole numbers"),
        (Categorical(2), None, "is missing"),
    ],
)
def test_bad_actions_are_refused(wrap, spec, action, message):
    env = wrap(lambda **options: Scripted(action_spec=spec, **options))
    td = env.reset()
    with pytest.raises((ValueError, KeyError), match=message):
        env.step(td if action is None else td.set("action", action))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda env: env.step(env.rand_action()), "before you step"),
        (lambda env: env.reset(torch.tensor([True, False])), "Reset all"),
        (lambda env: env.reset(torch.tensor([0, 1])), "one bool per env"),
        (lambda env: env.reset(TensorDict()), "not a TensorDict"),
        (lambda env: env.reset([True, False], seed=1), "cannot go with a mask"),
        (lambda env: env.set_seed(-1), "zero or more"),
        (lambda env: env.rollout(0), "at least 1"),
        (lambda env: env.rollout(1, lambda td: torch.zeros(2)), "not a TensorDict"),
        (lambda env: env.close() or env.reset(), "closed"),
        (lambda env: env.register_state("rng", Unbounded()), "already has"),
        (lambda _: CountingEnv(reward_spec=Unbounded()), "singleton"),
        (
            lambda _: CountingEnv(observation_spec=Composite(action=Unbounded())),
            "already an action",
        ),
        (lambda _: CountingEnv(observation_spec=Composite(x=Unbounded(2), shape=2)), "one env"),
    ],
)
def test_misuse_is_explained(use, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        use(CountingEnv(batch_size=(2,)))


class Plain(EnvBase):
    def __init__(self, batch_size=(), honours_mask=True):
        super().__init__(Bounded(0.0, 99.0, 1), Categorical(2), batch_size=batch_size)
        self.honours_mask, self.resets = honours_mask, []
        self.register_state("unused", Unbounded())

    def _reset(self, mask):
        self.resets.append(mask)
        keep = mask is not None and self.honours_mask
        self.t = self.t * ~mask.unsqueeze(-1) if keep else torch.zeros(*self.batch_size, 1)
        return {"observation": self.t}

    def _step(self, td):
        self.t = self.t + 1
        return {"observation": self.t, "reward": 1.0, "terminated": self.t >= 3}


def test_an_env_with_plain_state_is_reset_only_when_it_ends():
    env = Plain()
    assert column(env.rollout(7, break_when_any_done=False), "observation") == [0, 1, 2] * 2 + [0]
    assert env.resets == [None] * 3


def test_check_env_specs_names_the_missing_declaration_and_nothing_else(recwarn):
    check_env_specs(team(batch_size=(2,)))
    check_env_specs(SerialEnv(2, team))
    assert not recwarn
    with pytest.warns(UserWarning, match="`native = True` is missing from Plain"):
        check_env_specs(Plain((2,)))


@pytest.mark.filterwarnings("ignore:.*is missing from")
def test_check_env_specs_finds_a_reset_that_ignores_its_mask():
    with pytest.raises(ValueError, match="only the rows in its mask"):
        check_env_specs(Plain((2,), honours_mask=False))


def test_check_env_specs_finds_an_observation_out_of_bounds():
    env = Plain()
    env._reset = lambda mask: Plain._reset(env, mask) | {"observation": torch.tensor([-1.0])}
    with pytest.raises(ValueError, match='"observation" holds -1, which is outside'):
        check_env_specs(env)


def test_state_of_the_wrong_shape_is_refused():
    class Forgetful(InPlace):
        def _reset(self, mask):
            self.x = torch.zeros(1)
            return {"observation": torch.zeros(2, 1)}

    with pytest.raises(ValueError, match=r"'x' of Forgetful must stay a tensor of shape \(2, 1\)"):
        Forgetful().reset()
