"""Turns the steps of a trace into as few passes as it can."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from qkernels.fusion._capture import MOST_OPERANDS, evaluate
from qkernels.fusion._nodes import Formula, Node, formula_of
from qkernels.fusion._steps import Call, Elementwise, Step
from qkernels.fusion._windows import Access, Buffer, NeedsCopyError, Shape, Window, common_shape

MOST_POST_OP_ARRAYS = MOST_OPERANDS - 48  # the call may have operands of its own


def _windows(step: Elementwise) -> frozenset[Window]:
    return frozenset().union(*(node.windows for node in step.nodes))


def _can_join(first: Elementwise, second: Elementwise) -> bool:
    windows = _windows(first) | _windows(second)
    if first.shape != second.shape or len(windows) + len(first.results) + len(second.results) >= MOST_OPERANDS:
        return False
    try:
        common_shape(first.shape, windows)
    except NeedsCopyError:
        return False
    return True


def _result_steps(nodes: Sequence[Node], results: Sequence[Buffer]) -> list[Elementwise]:
    """Results of one shape share a step."""
    steps: list[Elementwise] = []
    for node, result in zip(nodes, results, strict=True):
        own = Elementwise(result.shape, (node,), (result,))
        place = next((i for i, step in enumerate(steps) if _can_join(step, own)), None)
        if place is None:
            steps.append(own)
        else:
            steps[place] = Elementwise(own.shape, (*steps[place].nodes, node), (*steps[place].results, result))
    return steps


def _without_dead_steps(steps: Sequence[Step], results: Sequence[Buffer]) -> list[Step]:
    needed = set(results)
    live = []
    for step in reversed(steps):
        if not step.results or not needed.isdisjoint(step.results):
            live.append(step)
            needed |= step.reads()
    return live[::-1]


def _formula(step: Elementwise, shape: Shape, running: Buffer | None = None) -> tuple[Formula, Access]:
    """The step over another shape of the same elements, and where its first result goes."""

    def reshaped(window: Window) -> Window:
        window = window.broadcast_to(step.shape).reshape(shape)
        if not window.has_plain_axes:
            raise NeedsCopyError
        return window

    def access_of(window: Window) -> Access | None:
        if window.buffer is not running:
            return (reshaped(window) if window.axes else window).access()
        if math.prod(shape) and reshaped(window) != running.whole():
            raise NeedsCopyError
        return None

    first, *others = (reshaped(result.whole()).access() for result in step.results)
    return formula_of(step.nodes, access_of, tuple(others)), first


def _as_post_op(step: Elementwise, producer: Call) -> Call | None:
    """One call that does both, if the step reads the producer's result element for element."""
    (running,) = producer.results
    if (
        math.prod(running.shape) != math.prod(step.shape)
        or len(_windows(step)) + len(step.results) > MOST_POST_OP_ARRAYS
    ):
        return None
    try:
        formula, out = _formula(step, running.shape, running)
    except NeedsCopyError:
        return None
    keywords = producer.keywords | {"out": out}
    only_copies = len(step.nodes) == 1 and step.nodes[0].window is not None
    if producer.takes_post_ops and not only_copies:
        keywords["post_ops"] = (*(keywords.get("post_ops") or ()), formula)
    elif not only_copies or not (producer.takes_post_ops or step.results[0].dtype == running.dtype):
        return None
    return replace(producer, keywords=keywords, results=step.results, takes_post_ops=False)


def _as_call(step: Step) -> Call:
    if isinstance(step, Call):
        needs_out = step.takes_out and "out" not in step.keywords
        return replace(step, keywords=step.keywords | {"out": step.results[0].whole().access()}) if needs_out else step
    shape = common_shape(step.shape, _windows(step))
    formula, out = _formula(step, shape)
    return Call(evaluate, (formula,), {"out": out}, step.results, takes_out=True, rows_shape=shape)


def schedule(traced_steps: Sequence[Step], nodes: Sequence[Node], results: Sequence[Buffer]) -> list[Call]:
    steps = _without_dead_steps([*traced_steps, *_result_steps(nodes, results)], results)
    readers = Counter(buffer for step in steps for buffer in step.reads())
    calls: list[Step] = []
    for step in steps:
        reads = step.reads() if isinstance(step, Elementwise) else set()
        for producer in reversed(calls if reads else []):
            is_candidate = isinstance(producer, Call) and producer.takes_out and "out" not in producer.keywords
            if not is_candidate or producer.results[0] not in reads or readers[producer.results[0]] > 1:
                continue
            assert isinstance(step, Elementwise)
            assert isinstance(producer, Call)
            if merged := _as_post_op(step, producer):
                calls.remove(producer)
                step = merged
                break
        calls.append(step)
    return [_as_call(step) for step in calls]
