import itertools

import pytest
import torch
from tensordict import TensorDict

from rlkit._keys import to_key
from rlkit.envs import step_mdp
from rlkit.testing import CountingEnv, assert_same

OPTIONS = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")


def transition(group, action, reward, flags):
    def values(*names):
        return {(*group, name): torch.randn(2, 3, 1) for name in names}

    root = TensorDict({**values("x", action, "other"), "top": torch.randn(2)}, [2])
    root["next"] = TensorDict(values("x", reward, *flags), [2])
    for td in (root, root["next"]) if group else ():
        td[group].batch_size = [2, 3]
    return root


@pytest.mark.parametrize("chosen", list(itertools.product([False, True], repeat=4)))
@pytest.mark.parametrize("group", [(), ("a", "b")])
@pytest.mark.parametrize("renamed", [False, True])
def test_every_option_matches_torchrl(chosen, group, renamed):
    peer = pytest.importorskip("torchrl.envs.utils").step_mdp
    usual = ("action", "reward", ("done", "terminated", "truncated"))
    action, reward, flags = ("push", "gain", ("over",)) if renamed else usual
    td, options = transition(group, action, reward, flags), dict(zip(OPTIONS, chosen, strict=True))
    keys = {
        "action_keys": [to_key((*group, action))],
        "reward_keys": [to_key((*group, reward))],
        "done_keys": [to_key((*group, flag)) for flag in flags],
    }
    before = td.clone()
    ours = step_mdp(td, **options, **(keys if renamed else {}))
    assert_same(ours, peer(td.clone(), **options, **keys))
    assert_same(td, before)


def test_groups_are_new_and_none_is_left_empty():
    td = TensorDict(
        {("a", "action"): 1, ("b", "x"): 2, ("next", "a", "reward"): 3, ("next", "x"): 4}
    )
    root = step_mdp(td)
    assert set(root.keys()) == {"b", "x"}
    root["b", "y"] = 5
    assert ("b", "y") not in td


def test_a_loop_by_hand_equals_a_rollout():
    env, steps = CountingEnv(9), []
    td = env.reset(seed=0)
    for _ in range(4):
        steps.append(env.step(env.rand_action(td)))
        td = step_mdp(steps[-1])
    env.set_seed(0)
    expected = env.rollout(4)
    assert_same(torch.stack(steps), expected)
    assert step_mdp(expected).names == ["time"]


def test_a_missing_next_is_named():
    with pytest.raises(KeyError, match='"next" is missing'):
        step_mdp(TensorDict(x=1))
