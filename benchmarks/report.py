"""Times the peers' cases, the limits, the other features and the cliffs; writes the tables and draws the chart."""

import argparse
import re
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from importlib.metadata import distributions
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import cliffs
import limits
from contenders import installed
from drawn_cases import draw_cases
from features import FEATURES
from jobs import Job
from matplotlib.figure import Figure
from modes import Mode, add_options, correct_ways, make_copies
from suites import SUITES, load_suite
from threadpoolctl import threadpool_limits

import qkernels as qk

PACKAGES = ("numpy", "torch", "onnxruntime", "openvino", "ai-edge-litert", "llama_cpp_python", "numba", "numexpr")
BURST_SECONDS = 0.02
SPIN_DOWN_SECONDS = 0.25  # idle pools spin for a while, on the cores that the next contender needs


class Row(NamedTuple):
    case: str
    ours: float
    peer: str
    theirs: float
    least: float | None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def medians(calls: list[Callable[[], Any]], rounds: int, pause: float = 0, copies: int = 1) -> list[float]:
    """Seconds per call. The calls take turns, so that a drifting clock affects all alike."""
    first = [min(timeit.repeat(call, number=1, repeat=2)) for call in calls]
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, once, seen in zip(calls, first, samples, strict=True):
            if once > max(20 * min(first), 0.005):  # so far behind that one sample will do
                seen.append(once)
                continue
            time.sleep(pause)
            for _ in range(copies):  # so that the caches hold what this call leaves, and not the last contender
                call()
            number = copies * max(1, int(BURST_SECONDS / copies / (seen[-1] if seen else once)))
            seen.append(timeit.timeit(call, number=number) / number)
    return [median(seen) for seen in samples]


def compare(
    case: str, build: Callable[[], Job], contenders: dict[str, Any], mode: Mode, threads: int, rounds: int
) -> Row | None:
    """None if no installed peer can do the case."""
    copies = make_copies(build, mode)
    ways = [(name, way) for name, module in contenders.items() for way in correct_ways(module, copies, mode, threads)]
    names = {name for name, _ in ways}
    if "qkernels" not in names:
        raise SystemExit(f"{case}: qkernels gives a wrong result")
    if names == {"qkernels"}:
        print(f"{case} is left out, because no installed peer can do it", file=sys.stderr)
        return None
    pause = SPIN_DOWN_SECONDS if threads > 1 else 0
    seconds = medians([way.run for _, way in ways], rounds, pause, mode.copies)
    times = [(its_seconds, name) for its_seconds, (name, _) in zip(seconds, ways, strict=True)]
    ours = min(its_seconds for its_seconds, name in times if name == "qkernels")
    theirs, peer = min((its_seconds, name) for its_seconds, name in times if name != "qkernels")
    return Row(case, ours, peer, theirs, limits.least_seconds(copies[0].job, mode.copies))


def summary(rows: list[Row]) -> str:
    def describe(name: str, ratios: list[float]) -> str:
        return f"{name} {geometric_mean(ratios):.2f} (worst {min(ratios):.2f})"

    families = groupby(rows, lambda row: row.case.split("/")[0])
    means = [describe(family, [row.ratio for row in members]) for family, members in families]
    return f"Geometric mean of the ratios: {', '.join(means)}; {describe('all', [row.ratio for row in rows])}."


def case_table(rows: list[Row]) -> str:
    has_limits = all(row.least for row in rows)
    lines = ["| case | qkernels, µs | fastest peer, µs | ratio |" + " share of limit |" * has_limits]
    lines.append("|---|--:|--:|--:|" + "--:|" * has_limits)
    for row in rows:
        line = f"| {row.case} | {row.ours * 1e6:,.2f} | {row.peer} {row.theirs * 1e6:,.2f} | {row.ratio:.2f} |"
        lines.append(f"{line} {row.least / row.ours:.0%} |" if row.least else line)
    return "\n".join([summary(rows), "", *lines])


def feature_table() -> str:
    lines = ["| job | µs per call |", "|---|---|"]
    with threadpool_limits(1):
        for group, calls in (group for feature in FEATURES for group in feature()):
            times = (
                f"{name} {seconds * 1e6:,.{2 if seconds < 1e-5 else 0}f}"
                for name, seconds in zip(calls, medians(list(calls.values()), 5), strict=True)
            )
            lines.append(f"| {group} | {'; '.join(times)} |")
    return "\n".join(lines)


def draw_chart(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.2 * len(rows)), layout="constrained")
    axes, ratios = figure.subplots(), [row.ratio for row in rows]
    bars = axes.barh(
        [row.case for row in rows],
        [r - 1 for r in ratios],
        left=1,
        color=["#3b75af" if r >= 1 else "#c53a32" for r in ratios],
    )
    axes.bar_label(bars, [f"{row.ratio:.2f} {row.peer}" for row in rows], padding=3, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(2, color="grey", linewidth=0.8, linestyle=":", zorder=0)
    axes.set(
        xscale="log",
        xlim=(min(ratios) / 1.6, max(ratios) * 1.6),
        ylim=(len(rows), -1),
        xlabel="fastest peer's time / qkernels' time",
    )
    ticks = [tick for tick in (0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 30) if min(ratios) / 1.6 < tick < max(ratios) * 1.6]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.tick_params(labelsize=8)
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=100)


def compare_suite(name: str, args: argparse.Namespace, mode: Mode) -> list[Row]:
    suite = load_suite(name)
    contenders = installed(suite.CONTENDERS)
    if args.peers:
        contenders = {peer: module for peer, module in contenders.items() if peer in ("qkernels", *args.peers)}
    cases = suite.CASES if args.draw is None or name != "kernels" else draw_cases(args.draw)
    chosen = [case for case in cases if re.search(args.pattern or "", case)]
    return [row for case in chosen if (row := compare(case, cases[case], contenders, mode, args.threads, args.rounds))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", help="only compare the cases that match this regular expression")
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", nargs="+", help="only these, such as numpy onednn torch")
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="write measurements.md and the charts there")
    parser.add_argument("--draw", type=int, metavar="SEED", help="other shapes and types for the kernels")
    parser.add_argument("--seed", type=int, default=0, help="of the cliff finder")
    add_options(parser.add_argument)
    args = parser.parse_args()
    mode = Mode(args.copies, args.consume)
    warnings.simplefilter("ignore")

    results = {name: rows for name in args.suites if (rows := compare_suite(name, args, mode))}
    versions = sorted({f"{package.name} {package.version}" for package in distributions() if package.name in PACKAGES})
    threads = f"{args.threads} thread{'s' * (args.threads > 1)}"
    setting = ", ".join([f"back end {qk.get_backend()}", threads, *mode.describe()])
    sections = [f"# Measurements\n\nWritten by `benchmarks/report.py`: {setting}; {', '.join(versions)}."]
    sections += [f"## {name.capitalize()}\n\n{case_table(rows)}" for name, rows in results.items()]
    if args.pattern is None:
        sections += [f"## One core's limits\n\n{limits.summary()}", f"## Other features\n\n{feature_table()}"]
        sections += [f"## Furthest from their limit\n\n```\n{cliffs.find(args.seed, 400, 1e7, True, 8)}\n```"]
    print("\n\n".join(sections))
    if args.write:
        (args.write / "measurements.md").write_text("\n\n".join(sections) + "\n", "utf-8")
        for name, rows in results.items():
            mean = geometric_mean(row.ratio for row in rows)
            draw_chart(rows, f"{name.capitalize()}: geometric mean {mean:.2f}; {setting}", args.write / f"{name}.png")


if __name__ == "__main__":
    main()
