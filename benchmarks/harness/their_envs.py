"""TorchRL's Gymnasium envs, with its documented options for speed."""

import gymnasium


def gym_env(simulator):
    """`simulator` is an ID or an env. Its actions are indices, as rlkit's are, and not one-hot."""
    from torchrl.envs import GymWrapper

    simulator = gymnasium.make(simulator) if isinstance(simulator, str) else simulator
    env = GymWrapper(simulator, categorical_action_encoding=True)
    env.fast_encoding()
    return env


def serial_env(simulator, count):
    from torchrl.envs import SerialEnv

    return SerialEnv(count, lambda: gym_env(simulator))
