import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rlkit.modules import EGreedyModule, NoisyLinear
from rlkit.recipes import dqn, load_policy

RAINBOW = {"noisy": True, "dueling": True, "distribution": "c51", "prioritized": True, "n_step": 3}


@pytest.mark.parametrize("changes", [{"noisy": True, "network": "simba"}, RAINBOW])
def test_noisy_layers_take_the_place_of_epsilon(changes):
    with dqn.make_collector(dqn.defaults("CartPole-v1", **changes)) as collector:
        layers = list(collector.policy.modules())
    linear = {type(each) for each in layers if isinstance(each, torch.nn.Linear)}
    assert linear == {NoisyLinear}
    assert not any(isinstance(each, EGreedyModule) for each in layers)


@pytest.mark.parametrize("changes", [{"noisy": True, "eps_end": 0.2}, {"noisy_sigma": 0.1}])
def test_a_setting_of_the_other_kind_of_exploration_is_refused(changes):
    with pytest.raises(ValueError, match=f"{list(changes)[-1]}=.* would have no effect"):
        dqn.defaults("CartPole-v1", **changes)


def exact_values(env, policy=None, gamma=0.99):
    """The values of a toy task's states under a table of actions, or else the best ones."""
    table = gymnasium.make(env).unwrapped.P
    states = np.arange(len(table))
    moves, rewards = np.zeros((len(table), 4, len(table))), np.zeros((len(table), 4))
    for state, action in np.ndindex(rewards.shape):
        for chance, after, reward, ended in table[state][action]:
            rewards[state, action] += chance * reward
            moves[state, action, after] += chance * (not ended)
    values = np.zeros(len(table))
    for _ in range(2000):
        q = rewards + gamma * moves @ values
        values = q.max(1) if policy is None else q[states, policy]
    return values


@pytest.mark.slow
@pytest.mark.parametrize(("env", "start"), [("FrozenLake-v1", 0), ("CliffWalkingSlippery-v1", 36)])
def test_default_targets_find_the_exact_values_and_longer_ones_do_not(env, start, tmp_path):
    best = exact_values(env)

    def learn(seed, **changes):
        """The learned value of the start, and the true one of the greedy policy."""
        out = str(tmp_path / f"{seed}-{len(changes)}")
        changes |= {"frames": 50_000, "max_episode_steps": 200, "normalize_rewards": False}
        dqn.train(dqn.defaults(env, seed=seed, out=out, progress=False, eval_episodes=1, **changes))
        states = TensorDict(observation=torch.arange(len(best)), batch_size=len(best))
        chosen = load_policy(out)[0].policy(states)
        true = exact_values(env, chosen["action"].numpy())[start]
        return chosen["action_value"][start].max().item(), true

    short = np.mean([learn(seed) for seed in range(3)], 0)
    long = np.mean([learn(seed, n_step=5) for seed in range(3)], 0)
    print(f"{env}: exact {best[start]:.3f}, one step {short}, five steps {long}")
    assert short == pytest.approx([best[start]] * 2, rel=0.2)
    assert long[0] < best[start] - 0.2 * abs(best[start])
