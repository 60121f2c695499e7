"""Make a program of a function: run it eagerly, trace it, compile it, and check each stage."""

import warnings
from collections.abc import Callable, Hashable

import torch

from rlkit._keys import KeyPath
from rlkit._tensordicts import Leaves
from rlkit._torch import is_autocasting, without_autocast
from rlkit.graphs import backends
from rlkit.graphs.check import Outcome, check
from rlkit.graphs.cuda.replay import Capturing
from rlkit.graphs.failure import Untraceable, explain
from rlkit.graphs.journal import Journal
from rlkit.graphs.program import Program
from rlkit.graphs.state import State
from rlkit.graphs.tracer import Code, trace
from rlkit.graphs.tripwires import first_touched

_DEVICES = {"cpu", "cuda", "meta"}
_MAX_CHANGES = 8  # Compilations for changed Python values, and traces in all, before giving up.
_MAX_TRACES = 40
_CALLS_PER_TRACE = 10_000  # So many calls earn another of each: rare changes are worth it.

Static = tuple[Hashable, ...]


class Uncompilable(Exception):
    """The function has to run eagerly. The message is a clause, and `__cause__` the error."""


class Compiler:
    """Makes the programs of one function. The arguments are those of `Graph`.

    Attributes:
        touched: The names of the closed objects that the function has been seen to use.
    """

    def __init__(
        self,
        fn: Callable[..., Leaves],
        watch: list[object],
        name: str,
        cudagraph: bool,
        commit: KeyPath | None,
    ) -> None:
        self._fn, self._watch, self._name, self._commit = fn, watch, name, commit
        self.cudagraph, self.compilations = cudagraph, 0
        self._only_traces = backends.only_traces()
        self.forget()

    def forget(self) -> None:
        """Free all compiled code."""
        self.touched: set[str] = set()
        self._codes: dict[str, Code] = {}  # by the fingerprint of their trace
        self._traced: State | None = None  # the state at the last trace
        self._traces = self._changes = 0

    def __getstate__(self) -> dict[str, object]:
        """A copy starts with nothing compiled."""
        blank = object.__new__(Compiler)
        blank.forget()
        return vars(self) | vars(blank)

    def walk(self) -> State:
        """All that the function can reach, as it is now."""
        return State(self._watch, self.touched)

    def run_eagerly(self, leaves: Leaves, static: Static) -> Leaves:
        """Call the function, and undo what it did unless it commits."""
        if self._commit is None:
            return self._fn(leaves, *static)
        journal = Journal(self.walk())
        with journal:
            outputs = self._fn(leaves, *static)
        if not outputs[self._commit]:
            outputs = {key: value.clone() for key, value in outputs.items()}
            journal.undo(draws=False)
        return outputs

    def make(self, leaves: Leaves, static: Static, calls: int) -> Program | None:
        """A checked program for this call, or None to run this one eagerly. Changes no state.

        `calls` counts those of the programs so far. Raises `Uncompilable` to give up for good.
        """
        state = self.walk()
        if state.lazy:
            return None  # Initialising a lazy layer cannot be undone.
        tensors = (t for t in (*state.tensors, *leaves.values()) if isinstance(t, torch.Tensor))
        devices = {tensor.device.type for tensor in tensors}
        if others := devices - _DEVICES:
            raise Uncompilable(f"there is no back end for the device {others.pop()}")
        blind = "meta" in devices  # It has no values to check, and shows that none is read.
        state = state if blind else self._with_all_touched(state, leaves, static)
        if state.hidden:
            raise Uncompilable(state.hidden)
        journal = Journal(state)
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        try:
            # An error from the first eager call is the caller's, and is no reason to fall back.
            first = None if blind else self._rehearse(leaves, static, journal)
            try:
                changed, before = self._count_trace(state, calls), self.compilations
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
                raise Uncompilable(explain(error)) from error
        finally:
            journal.undo()
            torch.set_autocast_cache_enabled(cached)

    def _with_all_touched(self, state: State, leaves: Leaves, static: Static) -> State:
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
            self.touched.add(place.name)
            self._traced, state = None, self.walk()
        return state

    def _rehearse(self, leaves: Leaves, static: Static, journal: Journal) -> tuple[Outcome, State]:
        with journal:
            outputs = self.run_eagerly(dict(leaves), static)
        after = self.walk()
        return Outcome.of(outputs, after, leaves, journal), after

    def _count_trace(self, state: State, calls: int) -> bool:
        """Raise if there have been too many. Returns whether a Python value is the reason."""
        name = self._traced.difference(state) if self._traced else None
        self._traced = state
        self._traces += 1
        earned = calls // _CALLS_PER_TRACE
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
        static: Static,
        state: State,
        journal: Journal,
        expected: list[Outcome],
    ) -> Program:
        try:
            traced = trace(lambda x: self._fn(x, *static), leaves, state, self.walk, self._commit)
        finally:
            journal.undo()
        # The trace runs eager's own kernels, so it is held to a tight tolerance, and over two
        # calls, as a frozen value shows only on the second. Compiled code rounds differently.
        rough = is_autocasting() or any(
            t.dtype in (torch.float16, torch.bfloat16) for t in traced.examples
        )
        program = Program(traced, backends.interpret(traced), state, leaves)
        check(program, expected, state, leaves, journal, 0.02 if rough else 1e-4)
        fingerprint = traced.fingerprint()
        if fingerprint not in self._codes:
            if expected and not self._only_traces:
                with torch.inference_mode(False), torch.no_grad(), without_autocast():
                    program.code = backends.compiled(traced)
                journal.undo()
                check(program, expected[:1], state, leaves, journal, 0.2 if rough else 0.01)
            self._codes[fingerprint] = program.code
            self.compilations += 1
        program.code = self._codes[fingerprint]
        try:
            if self.cudagraph and (capturing := Capturing.of(traced, self._uncaptured)):
                program.capture(capturing)
                check(program, expected, state, leaves, journal, 0.2 if rough else 0.01)
        except Untraceable as error:
            program.capture(None)
            self._uncaptured(error)
        return program

    def _uncaptured(self, error: Exception) -> None:
        if self.cudagraph:
            self.cudagraph = False
            warnings.warn(
                f"No CUDA graph of {self._name} can be captured, because {explain(error)}. "
                "It runs compiled but not captured.",
                RuntimeWarning,
                stacklevel=2,
            )
