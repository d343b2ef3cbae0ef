"""`CallSite` reads a script's own source, to learn where in its loop a member of `Run` is being used.

A loop such as `while run.step < n` tells the run neither where it starts nor where it ends, yet its first step has to
be seeded and its last one saved. Both can be read off the statements around the call. Where there is no source, as
under `python -c`, each answer is the cautious one.
"""

import ast
import bisect
import contextlib
import functools
import inspect
import linecache
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from harness.runtime import user_code

MOST_FRAMES = 12
_LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PURE_FUNCTIONS = ("int", "len", "min", "max", "float", "round")
_PRINTERS = ("print", "info", "debug", "warning", "write", "format")
_STEP = "__step__"


class CallSite:
    """A CallSite answers questions about the script's frames, from the caller up to the one that entered the Run."""

    def __init__(self) -> None:
        """Note the with-statement that is entering the Run. Loops around that one are not the run's."""
        self._entered_lines = {(id(frame), frame.f_code): frame.f_lineno for frame in _callers()}
        _statements_around(next(_callers()))  # the file is parsed now, before anyone can edit it

    def _entered_line(self, frame: FrameType) -> int | None:
        """Return the line that a frame was at when the Run was entered, or None if it has been called since."""
        return self._entered_lines.get((id(frame), frame.f_code))

    def _frames(self) -> Iterator[tuple[FrameType, list[ast.stmt] | None]]:
        """Yield each frame, innermost first, with the statements around its current line, outermost first."""
        for frame, _ in zip(_callers(), range(MOST_FRAMES), strict=False):
            statements = _statements_around(frame)
            entered_line = self._entered_line(frame)
            if entered_line is not None:
                yield frame, statements and [node for node in statements if node.lineno >= entered_line]
                return
            yield frame, statements

    def variables(self) -> dict[str, Any]:
        """Return the script's variables by name. An inner frame's hide those of the frames around it."""
        variables: dict[str, Any] = {}
        for frame, _ in self._frames():
            if self._entered_line(frame) is not None or not is_installed(frame.f_code.co_filename):
                variables = _namespace(frame) | variables
        return variables

    def is_outside_loops(self) -> bool:
        """Return whether the call is known to lie in no loop. One that ends in `break` only looks at a first item."""
        for frame, statements in self._frames():
            if statements is None:
                return False
            loops = [node for node in statements if isinstance(node, _LOOPS)]
            is_wrapper = is_installed(frame.f_code.co_filename) and frame.f_code.co_flags & inspect.CO_GENERATOR
            if not is_wrapper and any(not isinstance(loop.body[-1], ast.Break) for loop in loops):
                return False
        return True

    def only_shows_step(self) -> bool:
        """Return whether `run.step` is being read, above the loop, just to be printed or tested."""
        frame, statements = next(self._frames())
        if not statements or not self.is_outside_loops():
            return False
        below = [node for node in ast.walk(statements[0]) if getattr(node, "lineno", 0) > frame.f_lineno]
        if any(isinstance(node, _LOOPS) for node in below) and not _uses_run_to_start(below):
            return False  # the loop goes by a counter of its own, so this read is the last before its first step
        return _is_printing(statements[-1]) or isinstance(statements[-1], ast.If | ast.Assert)

    def has_loop_nearby(self) -> bool:
        """Return whether the call lies in a loop, or in a block that has one further down."""
        frame, statements = next(self._frames())
        if not statements or not self.is_outside_loops():
            return True
        return any(isinstance(node, _LOOPS) and node.lineno > frame.f_lineno for node in ast.walk(statements[0]))

    def follows_end_step(self) -> bool:
        """Return whether this turn of the loop has certainly passed its `run.end_step(...)` already."""
        for frame, statements in self._frames():
            for parent in reversed(statements or []):
                for block in (getattr(parent, name, []) for name in ("body", "orelse", "finalbody")):
                    if block and block[0].lineno <= frame.f_lineno <= block[-1].end_lineno:
                        earlier = [node for node in block if node.end_lineno < frame.f_lineno]
                        if any(map(_is_end_step, earlier)):
                            return True
                if isinstance(parent, _LOOPS):
                    return False
        return False

    def is_in_for_header(self) -> bool:
        """Return whether an iterator is being advanced by a `for` statement, which stops quietly at its end."""
        return any(statements and isinstance(statements[-1], ast.For) for _, statements in self._frames())

    def _loops(self) -> list[ast.For | ast.While]:
        return [node for _, statements in self._frames() for node in statements or [] if isinstance(node, _LOOPS)]

    def enumerate_counters(self) -> list[str]:
        """Return the variables that count the turns of a loop around the call, by `enumerate`."""
        counters = []
        for loop in self._loops():
            if (
                isinstance(loop, ast.For)
                and isinstance(loop.target, ast.Tuple)
                and "enumerate(" in ast.unparse(loop.iter)
            ):
                counters.append(ast.unparse(loop.target.elts[0]))
        return counters

    def epoch_variables(self) -> list[str]:
        """Return the variables that a loop over `run.epochs` around the call sets."""
        over_epochs = [
            loop for loop in self._loops() if isinstance(loop, ast.For) and ".epochs(" in ast.unparse(loop.iter)
        ]
        return [ast.unparse(loop.target) for loop in over_epochs]

    def deciding_names(self) -> list[str]:
        """Return the variables in the conditions of the loops around the call, unless those only decide on printing."""
        names: set[str] = set()
        for node in (node for loop in self._loops() for node in ast.walk(loop)):
            if isinstance(node, ast.If | ast.While) and not all(map(_is_printing, node.body)):
                names.update(part.id for part in ast.walk(node.test) if isinstance(part, ast.Name))
        return sorted(names)

    def last_step(self) -> int | None:
        """Return the step after which the outermost loop that goes by `run.step` will end, if its source says so."""
        for frame, statements in reversed(list(self._frames())):
            for loop in (node for node in statements or [] if isinstance(node, _LOOPS)):
                limits = list(_limits(loop, _namespace(frame)))
                if limits:
                    return min(limits)
        return None


def is_installed(path: str) -> bool:
    """Return whether a source file belongs to Python or to a package. A notebook's cell has no file, and does not."""
    return os.path.isfile(path) and not user_code.is_users(path)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith(("harness.", "contextlib")):
            yield frame
        frame = frame.f_back


def _namespace(frame: FrameType) -> dict[str, Any]:
    local_variables = frame.f_locals
    namespace = {**frame.f_globals, **local_variables}
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(local_variables, dict):
        local_variables.clear()  # it is a copy, which the frame would keep, and this step's tensors with it
    return namespace


def _statements_around(frame: FrameType) -> list[ast.stmt] | None:
    """Return the statements of the frame's function that contain its current line, or None if there is no source."""
    node: Any = _parsed(frame.f_code)
    if node is None:
        return None
    statements: list[ast.stmt] = []
    while node:
        if isinstance(node, _SCOPES):
            statements = []
        if isinstance(node, ast.stmt):
            statements.append(node)
        children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt | ast.ExceptHandler))
        node = next((child for child in children if child.lineno <= frame.f_lineno <= (child.end_lineno or 0)), None)
    return statements


@functools.lru_cache(256)
def _parsed(code: CodeType) -> ast.Module | None:
    linecache.checkcache(code.co_filename)
    return _parse("".join(linecache.getlines(code.co_filename)))


@functools.lru_cache(16)
def _parse(source: str) -> ast.Module | None:
    try:
        return ast.parse(source) if source else None
    except SyntaxError:  # a notebook's cell may have magics
        return None


def _is_printing(statement: ast.stmt) -> bool:
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
        return False
    function = statement.value.func
    return getattr(function, "id", getattr(function, "attr", "")) in _PRINTERS


def _uses_run_to_start(nodes: list[ast.AST]) -> bool:
    """Return whether any of these nodes reads `run.step`, or uses another member that would seed the first step."""
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    return any(
        node.attr in ("begin", "batches", "epochs") or (node.attr == "step" and node not in called)
        for node in attributes
    )


def _is_end_step(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Expr):
        return False
    calls = statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]
    return any(isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "end_step" for call in calls)


def _limits(loop: ast.For | ast.While, namespace: dict[str, Any]) -> Iterator[int]:
    """Yield each step at which this loop's header, or an `if ...: break` in its body, would end it."""
    tests = [(loop.test, False)] if isinstance(loop, ast.While) else []
    for statement in loop.body:
        if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Break | ast.Return):
            tests.append((statement.test, True))
    for test, ends_when in tests:
        for part in test.values if isinstance(test, ast.BoolOp) else [test]:
            with contextlib.suppress(Exception):  # an expression that cannot be worked out gives no limit
                yield _first_step_where(part, ends_when, namespace)
    for call in ast.walk(loop.iter) if isinstance(loop, ast.For) else []:
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) in ("range", "trange"):
            with contextlib.suppress(Exception):
                yield _length_from_zero(call, namespace)


def _first_step_where(test: ast.expr, wanted: bool, namespace: dict[str, Any]) -> int:
    """Return the first step at which a comparison of `run.step` has the wanted result."""
    source = _with_step_variable(test)
    if _STEP not in source or not isinstance(test, ast.Compare):
        raise ValueError("it does not go by the step")
    code = compile(source.replace("==", ">=").replace("!=", "<"), "<loop>", "eval")
    steps = range(1 << 40)
    first = bisect.bisect_left(steps, True, key=lambda step: bool(eval(code, namespace | {_STEP: step})) == wanted)
    return steps[1:][first - 1]  # this raises if the result never changes


def _length_from_zero(call: ast.Call, namespace: dict[str, Any]) -> int:
    """Return how many turns a loop such as `range(run.step, n)` would take in a new run."""
    sources = [_with_step_variable(argument) for argument in call.args]
    if len(sources) == 2 and isinstance(call.args[0], ast.Name):  # `start = run.step` came earlier
        sources[0] = _STEP
    if not any(_STEP in source for source in sources):
        raise ValueError("it does not go by the step")
    return len(range(*(eval(source, namespace | {_STEP: 0}) for source in sources)))


def _with_step_variable(expression: ast.expr) -> str:
    """Return an expression's source with a variable for `run.step`. Raise if evaluating it could have an effect."""
    source = ast.unparse(expression)
    for node in ast.walk(expression):
        if isinstance(node, ast.NamedExpr) or (
            isinstance(node, ast.Call) and getattr(node.func, "id", None) not in _PURE_FUNCTIONS
        ):
            raise ValueError("it may have an effect")
    tree = _StepReplacer().visit(ast.parse(source, mode="eval"))
    return ast.unparse(tree)


class _StepReplacer(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return ast.Name(_STEP, ast.Load()) if node.attr == "step" else self.generic_visit(node)
