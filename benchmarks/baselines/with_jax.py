"""Rejax's PPO and SBX's SAC, which run in an environment of their own: `make .venv/.jax`.

`python with_jax.py NAME SETTINGS` says that it is ready. Then it trains once for each line of its
input, and answers with the frames, the updates and the seconds. Compiling is not in those.
"""

import json
import math
import sys
import time


def ppo(*, frames, num_envs, steps, epochs, minibatch_size, lr, gamma, lmbda, episodes=0, **_):
    """On gymnax's CartPole, as one XLA program. It has no schedules, which would only cost time."""
    import jax
    import rejax

    size = num_envs * steps
    total = math.ceil(frames / size) * size
    algorithm = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        total_timesteps=total,
        eval_freq=total,
        skip_initial_evaluation=True,
        num_envs=num_envs,
        num_steps=steps,
        num_epochs=epochs,
        num_minibatches=size // minibatch_size,
        learning_rate=lr,
        gamma=gamma,
        gae_lambda=lmbda,
        ent_coef=0.0,
        max_grad_norm=0.5,
    )

    def evaluate(algorithm, state, key):
        game = algorithm.env, algorithm.env_params
        return episodes and rejax.evaluate.evaluate(algorithm.make_act(state), key, *game, episodes)

    key = jax.random.PRNGKey(0)
    program = jax.jit(algorithm.replace(eval_callback=evaluate).train).lower(key).compile()

    def train():
        start = time.perf_counter()
        state, _ = jax.block_until_ready(program(key))
        return int(state.global_step), int(state.actor_ts.step), time.perf_counter() - start

    return train


def sac(*, frames, init_random_frames, width, batch_size, lr):
    """On Gymnasium's Pendulum."""
    import jax
    import sbx

    def train():
        model = sbx.SAC(
            "MlpPolicy",
            "Pendulum-v1",
            learning_rate=lr,
            learning_starts=init_random_frames,
            batch_size=batch_size,
            policy_kwargs={"net_arch": [width, width]},
            seed=0,
        )
        model.learn(init_random_frames + 2)  # It compiles for each new model.
        before, start = model._n_updates, time.perf_counter()
        model.learn(frames - model.num_timesteps, reset_num_timesteps=False)
        jax.block_until_ready(model.policy.actor_state.params)
        seconds = time.perf_counter() - start
        updates = model._n_updates
        return model.num_timesteps, updates, seconds * updates / (updates - before)

    return train


if __name__ == "__main__":
    train = {"ppo": ppo, "sac": sac}[sys.argv[1]](**json.loads(sys.argv[2]))
    print("ready", flush=True)
    for _ in sys.stdin:
        print(json.dumps(train()), flush=True)
