"""How a case is called: again and again on the same buffers, or more as a program would call it.

Repeating one call rewards whatever it leaves in the caches for itself, and never pays for a result that it has
pushed out of them. Copies that take turns remove the reward, and a consumer adds the cost.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from contenders import Runner, correct_runners
from jobs import Array, Job

type Call = Callable[[], Any]


class Mode(NamedTuple):
    copies: int = 1
    consume: bool = False

    def describe(self) -> list[str]:
        """The ways in which this differs from repeating one call."""
        phrases = []
        if self.copies > 1:
            phrases.append(f"{self.copies} copies in turn")
        if self.consume:
            phrases.append("each result read")
        return phrases


class Copy(NamedTuple):
    job: Job
    want: Array


class Way(NamedTuple):
    run: Call  # does the next copy
    runners: tuple[Runner, ...]  # they own the buffers that it writes to


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def add_options(add_option: Callable[..., Any]) -> None:
    """For argparse and for pytest alike."""
    add_option(
        "--copies",
        type=positive_integer,
        default=1,
        metavar="N",
        help="N jobs of each case take turns, each with its own buffers; times are still per call",
    )
    add_option("--consume", action="store_true", help="read the whole result after each call, and time that too")


def make_copies(build: Callable[[], Job], mode: Mode) -> list[Copy]:
    jobs = [build() for _ in range(mode.copies)]
    return [Copy(job, job.expected()) for job in jobs]


def run_and_read(runner: Runner) -> None:
    """The largest byte is about the least work that still reads them all, and is the same work for any type."""
    runner.run_for_output().ravel(order="K").view(np.uint8).max()


def in_turns(calls: list[Call]) -> Call:
    if len(calls) == 1:
        return calls[0]  # a wrapper would show in the time of a small call
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def correct_ways(contender: ModuleType, copies: list[Copy], mode: Mode, threads: int) -> list[Way]:
    """Each way in which the contender does every copy correctly."""
    runners_by_copy = [correct_runners(contender, copy.job, copy.want, threads) for copy in copies]
    if len({len(runners) for runners in runners_by_copy}) > 1:
        return []  # some way was right on only some of the copies, so the lists no longer line up
    ways = []
    for runners in zip(*runners_by_copy, strict=True):
        calls = [partial(run_and_read, runner) if mode.consume else runner.run for runner in runners]
        ways.append(Way(in_turns(calls), runners))
    return ways
