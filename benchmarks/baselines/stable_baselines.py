"""Stable-Baselines3 with the settings of the hand-written scripts, and what they return."""

import time

import torch


def ppo(
    env_id, *, frames, num_envs, steps, epochs, minibatch_size, lr, gamma, lmbda, anneal_clip,
    normalize=False, episodes=0,
):  # fmt: skip
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    envs = make_vec_env(env_id, num_envs)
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
        device="cpu",
        seed=0,
    )
    start = time.perf_counter()
    model.learn(frames)
    seconds = time.perf_counter() - start
    if episodes:
        score = evaluate_policy(model, make_vec_env(env_id, 20), episodes)[0]
        print(f"Trained on {model.num_timesteps:,} frames. Mean return: {score:.2f}")
    return model.num_timesteps, model._n_updates * steps * num_envs // minibatch_size, seconds


def sac(env_id, *, frames, random_frames, width, batch_size, lr):
    from stable_baselines3 import SAC

    model = SAC(
        "MlpPolicy",
        env_id,
        learning_rate=lr,
        learning_starts=random_frames,
        batch_size=batch_size,
        policy_kwargs={"net_arch": [width, width]},
        device="cpu",
        seed=0,
    )
    start = time.perf_counter()
    model.learn(frames)
    return model.num_timesteps, model._n_updates, time.perf_counter() - start
