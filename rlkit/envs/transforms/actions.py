"""Transforms of actions."""

from collections.abc import Iterable

from tensordict import TensorDictBase

from rlkit._keys import Key, show, to_paths
from rlkit.envs.layout import EnvSpecs
from rlkit.envs.transforms.base import Transform
from rlkit.specs import Bounded


class ClipAction(Transform):
    """Clips actions to their bounds on the way in, by default every bounded one.

    The transition keeps the unclipped action, which is the one that its log-probability is for.
    """

    def __init__(self, in_keys: Iterable[Key] | None = None) -> None:
        super().__init__()
        self.in_keys = None if in_keys is None else to_paths(in_keys)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        bounded = {p: spec for p, spec in specs._actions.items() if isinstance(spec, Bounded)}
        for path in self.in_keys or ():
            if path not in bounded:
                raise ValueError(
                    f"{show(path)} is not among the bounded actions: {show(*bounded)}."
                )
        self._specs = {path: bounded[path] for path in self.in_keys or bounded}
        return specs

    def on_action(self, td: TensorDictBase) -> TensorDictBase:
        for path, spec in self._specs.items():
            td.set(path, spec.project(td.get(path)))
        return td
