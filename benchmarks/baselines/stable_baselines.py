"""Stable-Baselines3 with the settings of the hand-written scripts, and what they return.

Like them, it has fused Adam, which is not its default.
"""

import time

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, VecNormalize


class Pool(VecEnv):
    """EnvPool's envs, with true final observations and no filler steps."""

    def __init__(self, env_id, num_envs):
        import envpool

        threads = {"num_threads": 1} if env_id.startswith("CartPole") else {}  # As on every side.
        self.pool = envpool.make_gymnasium(env_id, num_envs=num_envs, **threads)
        super().__init__(num_envs, self.pool.observation_space, self.pool.action_space)

    def reset(self):
        return self.pool.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observation, reward, terminated, truncated, _ = self.pool.step(self.actions)
        done, infos = terminated | truncated, [{} for _ in range(self.num_envs)]
        if len(ended := np.flatnonzero(done)):
            for index in ended:
                infos[index]["terminal_observation"] = observation[index].copy()
                infos[index]["TimeLimit.truncated"] = not terminated[index]
            observation[ended] = self.pool.step(self.actions[ended], ended)[0]
        return observation, reward, done, infos

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.pool, attr_name, None)] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    set_attr = env_method = close = None  # Abstract, and never called here.


def make_envs(env_id, backend, count):
    if backend == "envpool":
        return VecMonitor(Pool(env_id, count))
    return VecMonitor(DummyVecEnv([lambda: gymnasium.make(env_id)] * count))


def ppo(
    env_id, backend, *, frames, num_envs, steps, epochs, minibatch_size, lr, gamma, lmbda,
    anneal_clip, normalize=False, episodes=0,
):  # fmt: skip
    torch.set_num_threads(1)
    envs = make_envs(env_id, backend, num_envs)
    model = PPO(
        "MlpPolicy",
        VecNormalize(envs, gamma=gamma) if normalize else envs,
        n_steps=steps,
        batch_size=minibatch_size,
        n_epochs=epochs,
        gamma=gamma,
        gae_lambda=lmbda,
        learning_rate=lambda remaining: lr * max(remaining, 0),
        clip_range=lambda remaining: 0.2 * (max(remaining, 0) if anneal_clip else 1),
        policy_kwargs={"log_std_init": -0.5, "optimizer_kwargs": {"eps": 1e-5, "fused": True}},
        device="cpu",
        seed=0,
    )
    start = time.perf_counter()
    model.learn(frames)
    seconds = time.perf_counter() - start
    if episodes:
        score = evaluate_policy(model, make_envs(env_id, backend, 20), episodes)[0]
        print(f"Trained on {model.num_timesteps:,} frames. Mean return: {score:.2f}")
    return model.num_timesteps, model._n_updates * steps * num_envs // minibatch_size, seconds


def sac(env_id, *, frames, init_random_frames, width, batch_size, lr):
    model = SAC(
        "MlpPolicy",
        env_id,
        learning_rate=lr,
        learning_starts=init_random_frames,
        batch_size=batch_size,
        policy_kwargs={"net_arch": [width, width], "optimizer_kwargs": {"fused": True}},
        device="cpu",
        seed=0,
    )
    start = time.perf_counter()
    model.learn(frames)
    return model.num_timesteps, model._n_updates, time.perf_counter() - start
