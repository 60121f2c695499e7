"""`Graph`: choose the program that fits a call, make one if none does, or run eagerly."""

import gc
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from tensordict.nn.probabilistic import interaction_type

from rlkit._keys import Path
from rlkit._tensordicts import Leaves
from rlkit._tracing import is_tracing, rehearsing
from rlkit.graphs import backends, capture
from rlkit.graphs.check import Outcome, check
from rlkit.graphs.failure import Untraceable, explain
from rlkit.graphs.introspection import is_users
from rlkit.graphs.journal import Journal
from rlkit.graphs.program import Program
from rlkit.graphs.state import State
from rlkit.graphs.tracer import trace
from rlkit.graphs.tripwires import first_touched

_MAX_CHANGES = 8  # Compilations for changed Python values, and traces in all, before giving up.
_MAX_TRACES = 40
_CALLS_PER_TRACE = 10_000  # So many calls earn another of each: rare changes are worth it.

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
        compilations: How many different graphs have been compiled.
        compile_seconds: The time spent on tracing, compiling and checking them.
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
        commit: Path | None = None,
    ) -> None:
        if compile not in (False, True, "strict"):
            raise ValueError(f'compile must be False, True or "strict", but got {compile!r}.')
        self.compilations = 0
        self.compile_seconds = 0.0
        self.eager = not compile
        self._fn, self._watch, self._name, self._commit = fn, list(watch), name, commit
        if is_users(getattr(fn, "__module__", None)) and not any(fn is w for w in self._watch):
            self._watch.append(fn)
        self._strict, self._cudagraph = compile == "strict", cudagraph
        self._only_traces = backends.only_traces()
        self._pins = 0
        self._forget()

    def _forget(self) -> None:
        self._codes: dict[str, backends.Code] = {}
        self._programs: dict[Hashable, _Programs] = {}  # by signature
        self._recent: list[tuple[State, _Programs]] = []
        self._pinned: dict[Hashable, tuple[State, _Programs]] = {}  # by the static arguments
        self._touched: set[str] = set()  # the closed objects that the function uses
        self._traced: State | None = None  # the state at the last trace
        self._calls = self._traces = self._changes = 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a graph starts with nothing compiled."""
        blank = object.__new__(Graph)
        blank._forget()
        return vars(self) | vars(blank) | {"_pins": 0}

    @property
    def compiled(self) -> bool:
        """Whether compiled code has run, and still does."""
        return self._calls > 0 and not self.eager

    @property
    def captured(self) -> bool:
        """Whether all of that code runs as CUDA graphs."""
        codes = [p.code for by in self._programs.values() for each in by.values() for p in each]
        replayed = all(isinstance(code, capture.Replay) for code in codes)
        return self.compiled and self._cudagraph and replayed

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
        if self.eager:
            return self._run_eagerly(leaves, static)
        if torch._C._len_torch_dispatch_stack() and (is_tracing() or _in_journal()):
            return self._run_eagerly(leaves, static)  # This graph becomes part of an outer one.
        key = _key(leaves, static)
        for thorough in (False, True):
            state, programs = self._current(static, thorough)
            for program in programs.get(key, ()):
                if (outputs := program(state, leaves)) is not None:
                    self._calls += 1
                    return outputs

        start, collecting = time.perf_counter(), gc.isenabled()
        gc.disable()  # Tracing makes many objects, and each collection walks all of torch's too.
        try:
            with rehearsing():
                made = self._make(leaves, static)
        finally:
            if collecting:
                gc.enable()
            self.compile_seconds += time.perf_counter() - start
        if made is not None:
            state, programs = self._current(static, True)  # It may have found more to watch.
        if made is None or (outputs := made(state, leaves)) is None:
            self._pinned.clear()
            return self._run_eagerly(leaves, static)
        programs.setdefault(key, []).append(made)
        self._calls += 1
        return outputs

    def _compiled_for(self, keys: Iterable[Path], *static: Hashable) -> tuple[State, list[Program]]:
        """The state as it is now, and the programs that exist for it and for such a call."""
        state, programs = self._current(static)
        apart = self.eager or torch._C._len_torch_dispatch_stack()
        return state, [] if apart else programs.get(_key(keys, static), [])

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
            state = self._walk()
            found = state, self._programs.setdefault(state.signature, {})
            self._recent = [found, *self._recent[:3]]
        if self._pins:
            self._pinned[static] = found
        return found

    def _walk(self) -> State:
        return State(self._watch, self._touched)

    def _run_eagerly(self, leaves: Leaves, static: tuple[Hashable, ...]) -> Leaves:
        if self._commit is None:
            return self._fn(leaves, *static)
        journal = Journal(self._walk())
        with journal:
            outputs = self._fn(leaves, *static)
        if not outputs[self._commit]:
            outputs = {key: value.clone() for key, value in outputs.items()}
            journal.undo(draws=False)
        return outputs

    def _make(self, leaves: Leaves, static: tuple[Hashable, ...]) -> Program | None:
        """A checked program for this call, or None to run it eagerly. Changes no state."""
        state = self._walk()
        if state.lazy:
            return None  # Initialising a lazy layer cannot be undone.
        # Tensors on the meta device have no values to check. They show that none is read.
        blind = any(getattr(t, "is_meta", False) for t in (*state.tensors, *leaves.values()))
        state = state if blind else self._with_all_touched(state, leaves, static)
        if state.hidden:
            self.give_up(state.hidden)
            return None
        journal = Journal(state)
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        try:
            # An error from the first eager call is the caller's, and is no reason to fall back.
            first = None if blind else self._rehearse(leaves, static, journal)
            try:
                changed, before = self._count_trace(state), self.compilations
                expected = []
                if first:
                    second = self._rehearse(leaves, static, journal)
                    if name := first[1].difference(second[1]):
                        raise Untraceable(f"it changes the Python value {name} on every call")
                    if name := journal.foreign_draw():
                        raise Untraceable(f"it draws from {name}, which is not a torch generator")
                    if state.difference(first[1]):
                        return None  # This call sets something up. The next one can be traced.
                    journal.undo()
                    expected = [first[0], second[0]]
                program = self._compile(leaves, static, state, journal, expected)
                self._changes += changed and self.compilations > before
                return program
            except Exception as error:
                failure = error
        finally:
            journal.undo()
            torch.set_autocast_cache_enabled(cached)
        self.give_up(explain(failure), failure)
        return None

    def _with_all_touched(
        self, state: State, leaves: Leaves, static: tuple[Hashable, ...]
    ) -> State:
        """The state, once its walk goes into each closed object that the function touches."""
        while state.closed and not state.hidden:
            journal = Journal(state)
            try:
                with journal:
                    place = first_touched(state.closed, lambda: self._fn(dict(leaves), *static))
            finally:
                journal.undo()
            if place is None:
                break
            self._touched.add(place.name)
            self._recent, self._traced, state = [], None, self._walk()
            self._pinned.clear()
        return state

    def give_up(self, reason: str, failure: Exception | None = None) -> None:
        """Run eagerly from now on, with a warning that gives the reason; or raise, if strict."""
        cause = f"{self._name} cannot be compiled, because {reason}."
        cause = cause[0].upper() + cause[1:]
        if self._strict:
            raise RuntimeError(f"{cause} Pass compile=False to run it eagerly.") from failure
        self.eager = True
        self._forget()
        warnings.warn(f"{cause} It runs eagerly, which is slower.", RuntimeWarning, stacklevel=4)

    def _rehearse(
        self, leaves: Leaves, static: tuple[Hashable, ...], journal: Journal
    ) -> tuple[Outcome, State]:
        with journal:
            outputs = self._run_eagerly(dict(leaves), static)
        after = self._walk()
        return Outcome.of(outputs, after, leaves, journal), after

    def _count_trace(self, state: State) -> bool:
        """Raise if there have been too many. Returns whether a Python value is the reason."""
        name = self._traced.difference(state) if self._traced else None
        self._traced = state
        self._traces += 1
        earned = self._calls // _CALLS_PER_TRACE
        too_many = self._traces > _MAX_TRACES + earned
        if name and (too_many or self._changes >= _MAX_CHANGES + earned):
            raise Untraceable(
                f"{name} keeps changing, and a value that changes belongs in a tensor"
            )
        if too_many:
            raise Untraceable("the shapes or keys of its inputs keep changing")
        return name is not None

    def _compile(
        self,
        leaves: Leaves,
        static: tuple[Hashable, ...],
        state: State,
        journal: Journal,
        expected: list[Outcome],
    ) -> Program:
        try:
            traced = trace(lambda x: self._fn(x, *static), leaves, state, self._walk, self._commit)
        finally:
            journal.undo()
        # The trace runs eager's own kernels, so it is held to a tight tolerance, and over two
        # calls, as a frozen value shows only on the second. Compiled code rounds differently.
        rough = torch._C._is_any_autocast_enabled() or any(
            t.dtype in (torch.float16, torch.bfloat16) for t in traced.examples
        )
        program = Program(traced, backends.interpret(traced), state, leaves)
        check(program, expected, state, leaves, journal, 0.02 if rough else 1e-4)
        fingerprint = traced.fingerprint()
        if fingerprint not in self._codes:
            if expected and not self._only_traces:
                with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
                    program.code = backends.compiled(traced)
                journal.undo()
                check(program, expected[:1], state, leaves, journal, 0.2 if rough else 0.01)
            self._codes[fingerprint] = program.code
            self.compilations += 1
        program.code = code = self._codes[fingerprint]
        if self._cudagraph and (capturer := capture.capturer_for(traced)):
            program.code = capture.Replay(
                code, traced, program.transient, capturer, self._uncaptured
            )
            try:
                check(program, expected, state, leaves, journal, 0.2 if rough else 0.01)
            except Untraceable as error:
                program.code = code
                self._uncaptured(error)
        return program

    def _uncaptured(self, error: Exception) -> None:
        if self._cudagraph:
            self._cudagraph = False
            warnings.warn(
                f"No CUDA graph of {self._name} can be captured, because {explain(error)}. "
                "It runs compiled but not captured.",
                RuntimeWarning,
                stacklevel=2,
            )


def _key(keys: Iterable[Path], static: Hashable) -> Hashable:
    """All that selects a program, apart from the state and the layout of the inputs."""
    return (
        tuple(keys),
        static,
        interaction_type(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch._C._is_any_autocast_enabled() and _autocast(),
    )


def _autocast() -> Hashable:
    return tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    )


def _in_journal() -> bool:
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(isinstance(mode, Journal) for mode in modes)
