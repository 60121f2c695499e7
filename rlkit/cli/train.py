"""`rlkit train ALGO ENV [flags]`."""

import tyro

from rlkit.recipes import ALGORITHMS
from rlkit.recipes.registry import find_recipe

_USAGE = f"rlkit train ALGO ENV [flags], where ALGO is one of {', '.join(ALGORITHMS)}"


def run(arguments: list[str]) -> None:
    """Train with the settings that are tuned for the env, as changed by the flags."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(
            f"usage: {_USAGE}.\n`rlkit train ALGO ENV --help` lists the flags and their defaults."
        )
        return
    if not arguments or arguments[0].startswith("-"):
        raise ValueError(f"Name an algorithm first: {_USAGE}.")
    algorithm, *flags = arguments
    recipe = find_recipe(algorithm)
    if flags and not flags[0].startswith("-"):
        env = flags.pop(0)
    elif {"-h", "--help"} & set(flags):
        env = "ENV"
    else:
        raise ValueError(f"Name an env after the algorithm: rlkit train {algorithm} CartPole-v1.")
    default = recipe.defaults(env)
    config = tyro.cli(
        recipe.Config, default=default, args=flags, prog=f"rlkit train {algorithm} {env}"
    )
    summary = recipe.train(config)
    mode = (
        f"after {summary['compile_seconds']:.1f} s of compiling"
        if summary["compiled"]
        else "eagerly"
    )
    unit = "frames" if summary["frames"] else "updates"
    print(f"Trained for {summary[unit]:,} {unit} in {summary['train_seconds']:.1f} s, {mode}.")
    print(f"The policy, the metrics and curve.png are in {summary['out']}")
    print(f"Mean return of {summary['eval_episodes']} episodes: {summary['eval_return']:.2f}")
