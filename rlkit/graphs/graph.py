"""`Graph`: choose the program that fits a call, make one if none does, or run eagerly."""

import gc
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from tensordict.nn.probabilistic import interaction_type

from rlkit._keys import KeyPath
from rlkit._tensordicts import Leaves
from rlkit._timing import timed
from rlkit._torch import LACKING, count_modes, dispatch_modes, is_autocasting
from rlkit._tracing import is_tracing, rehearsing
from rlkit.graphs.compiler import Compiler, Static, Uncompilable
from rlkit.graphs.introspection import is_users
from rlkit.graphs.journal import Journal
from rlkit.graphs.program import Program
from rlkit.graphs.state import State

_Programs = dict[Hashable, list[Program]]


class Graph:
    """A function from leaves to leaves that runs as compiled code and behaves as it does eagerly.

    Args:
        fn: `fn(leaves, *static)` takes and returns a dict of tensors. It may change the tensors
            in `watch`, in place or by assignment, and draw random numbers from torch.
        watch: The modules and other objects that `fn` uses. Their tensors are read
            on each call, and a change in any other value that they hold retraces. An object is
            skipped if its class sets `_graph_opaque = True`, and so are the attributes that it
            names in `_graph_ignore`.
        name: What warnings call the function.
        compile: If true, code that cannot be compiled runs eagerly after one warning.
            `"strict"` raises instead, and `False` calls `fn` as it is.
        cudagraph: Whether to capture a CUDA graph when the tensors are on a GPU.
        commit: The key of a boolean scalar output. A call in which it is false changes no state.

    Attributes:
        watch: What is watched.
        calls: How many calls compiled code has served.
        compile_seconds: The time spent on tracing, compiling and checking.
        eager: Whether calls go straight to `fn`, by choice or after a warning.

    >>> net = torch.nn.Linear(3, 2)
    >>> graph = Graph(lambda x: {("y",): net(x["x",])}, watch=[net], compile=False)
    >>> graph({("x",): torch.zeros(5, 3)})["y",].shape
    torch.Size([5, 2])
    """

    _graph_opaque = True

    def __init__(
        self,
        fn: Callable[..., Leaves],
        *,
        watch: Iterable[object] = (),
        name: str = "the function",
        compile: bool | Literal["strict"] = True,
        cudagraph: bool = True,
        commit: KeyPath | None = None,
    ) -> None:
        if compile not in (False, True, "strict"):
            raise ValueError(f'compile must be False, True or "strict", but got {compile!r}.')
        self.calls, self.compile_seconds = 0, 0.0
        self.eager = not compile
        self.watch = watch = list(watch)
        if is_users(getattr(fn, "__module__", None)) and not any(fn is each for each in watch):
            watch.append(fn)
        self._compiler = Compiler(fn, watch, name, cudagraph, commit)
        self._name, self._strict, self._pins = name, compile == "strict", 0
        self._programs: dict[Hashable, _Programs] = {}  # by the signature of their state
        self._recent: list[tuple[State, _Programs]] = []
        self._pinned: dict[Hashable, tuple[State, _Programs]] = {}  # by the static arguments
        if compile and LACKING:
            self.give_up(f"torch {torch.__version__} lacks {', '.join(LACKING)}")

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a graph starts with nothing compiled."""
        return vars(self) | {"calls": 0, "_pins": 0, "_programs": {}, "_recent": [], "_pinned": {}}

    @property
    def compilations(self) -> int:
        """How many different graphs have been compiled."""
        return self._compiler.compilations

    @property
    def compiled(self) -> bool:
        """Whether compiled code has run, and still does."""
        return self.calls > 0 and not self.eager

    @property
    def captured(self) -> bool:
        """Whether all of that code runs as CUDA graphs."""
        programs = [p for by in self._programs.values() for each in by.values() for p in each]
        replayed = all(program.replay or program.trace.is_idle for program in programs)
        return self.compiled and self._compiler.cudagraph and replayed

    def release(self) -> None:
        """Free the compiled code and its memory now. Another call would compile again."""
        self._programs, self._recent, self._pinned = {}, [], {}
        self._compiler.forget()

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Promise that no Python value in `watch` changes, so that only the first call checks.

        Values may change along with the static arguments: the first call with each of those checks.
        """
        self._pins += 1
        try:
            yield
        finally:
            self._pins -= 1
            self._pinned.clear()

    def __call__(self, leaves: Leaves, *static: Hashable) -> Leaves:
        """`fn(leaves, *static)`. Compiled outputs carry no gradient and never alias the state."""
        if self.eager or (count_modes() and _inside_another_graph()):
            return self._compiler.run_eagerly(leaves, static)
        key = _key(leaves, static)
        for thorough in (False, True):
            state, programs = self._current(static, thorough)
            for program in programs.get(key, ()):
                if (outputs := program(state, leaves)) is not None:
                    self.calls += 1
                    return outputs

        if (made := self._make(leaves, static)) is not None:
            state, programs = self._current(static, True)  # It may have found more to watch.
        if made is None or (outputs := made(state, leaves)) is None:
            self._pinned.clear()
            return self._compiler.run_eagerly(leaves, static)
        programs.setdefault(key, []).append(made)
        self.calls += 1
        return outputs

    def programs(self, keys: Iterable[KeyPath], *static: Hashable) -> tuple[State, list[Program]]:
        """The state as it is now, and the programs that exist for it and for such a call.

        It is for a caller that runs them in a loop of its own, and adds to `calls`.
        """
        state, programs = self._current(static)
        apart = self.eager or count_modes()
        return state, [] if apart else programs.get(_key(keys, static), [])

    def give_up(self, reason: str, failure: BaseException | None = None) -> None:
        """Run eagerly from now on, with a warning that gives the reason; or raise, if strict."""
        cause = f"{self._name} cannot be compiled, because {reason}."
        cause = cause[0].upper() + cause[1:]
        if self._strict:
            raise RuntimeError(f"{cause} Pass compile=False to run it eagerly.") from failure
        self.eager = True
        self.release()
        warnings.warn(f"{cause} It runs eagerly, which is slower.", RuntimeWarning, stacklevel=5)

    def _current(self, static: Hashable, thorough: bool = False) -> tuple[State, _Programs]:
        """The state as it is now, and the programs that were made for its signature.

        Unless `thorough`, the tensors may have changed their layout. A program checks that itself.
        """
        if not thorough and (found := self._pinned.get(static)):
            return found
        for i, found in enumerate(self._recent):
            if found[0].is_current() if thorough else found[0].guards.hold():
                if i:
                    self._recent.insert(0, self._recent.pop(i))
                break
        else:
            state = self._compiler.walk()
            found = state, self._programs.setdefault(state.signature, {})
            self._recent = [found, *self._recent[:3]]
        if self._pins:
            self._pinned[static] = found
        return found

    @timed("compile", whole=True)
    def _make(self, leaves: Leaves, static: Static) -> Program | None:
        start, collecting = time.perf_counter(), gc.isenabled()
        touched = len(self._compiler.touched)
        gc.disable()  # Tracing makes many objects, and each collection walks all of torch's too.
        try:
            with rehearsing():
                return self._compiler.make(leaves, static, self.calls)
        except Uncompilable as error:
            reason, failure = str(error), error.__cause__
        finally:
            if collecting:
                gc.enable()
            self.compile_seconds += time.perf_counter() - start
            if len(self._compiler.touched) != touched:  # Earlier walks did not go far enough.
                self._recent, self._pinned = [], {}
        self.give_up(reason, failure)
        return None


def _key(keys: Iterable[KeyPath], static: Hashable) -> Hashable:
    """All that selects a program, apart from the state and the layout of the inputs."""
    return (
        tuple(keys),
        static,
        interaction_type(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        is_autocasting() and _autocast(),
    )


def _autocast() -> Hashable:
    return tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    )


def _inside_another_graph() -> bool:
    return is_tracing() or any(isinstance(mode, Journal) for mode in dispatch_modes())
