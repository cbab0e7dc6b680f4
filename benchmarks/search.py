"""Time the proved maximum of each model: treeopt against Veritas, SCIP and HiGHS.

Each is timed warm, from the fitted model to its answer, in a process of its own. SCIP and HiGHS
solve Mišić's model with all rows. The ratio is the fastest peer's time over treeopt's.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import harness
import models
from contenders import Task
from harness import Ratio, Stopwatch, Timing

OURS = ["treeopt", "treeopt, 1 thread"]
PEERS = ["Veritas", "SCIP", "HiGHS"]


class Line(NamedTuple):
    model: str
    timings: dict[str, Timing]

    @property
    def peers(self) -> list[Timing]:
        return [timing for name, timing in self.timings.items() if name in PEERS]

    @property
    def best_peer(self) -> str:
        """The fastest to a proof, or else the one with the smallest gap."""

        def rank(name: str) -> tuple[bool, float, float]:
            timing = self.timings[name]
            return not timing.proved, timing.gap, timing.seconds

        return min(self.timings.keys() & PEERS, key=rank)

    def ratio(self, ours: str = "treeopt") -> Ratio | None:
        return harness.ratio(self.timings[ours], self.peers)


def maximum(folder: Path, name: str) -> Task:
    return Task(models.load(folder, name), {})


def measure(name: str, stopwatch: Stopwatch, options: argparse.Namespace) -> Line:
    time = partial(stopwatch.time, name, partial(maximum, options.data, name))
    timings = {contender: time(contender) for contender in OURS}
    limit = stopwatch.peer_limit(timings["treeopt"])
    # The likely winner goes first, so that a race is short.
    for peer in sorted(options.peers, key=lambda peer: (peer == "Veritas") == models.is_wide(name)):
        timings[peer] = time(peer, limit)
        if options.race and timings[peer].proved:
            limit = min(limit, timings[peer].seconds)
    return Line(name, timings)


def print_times(lines: Sequence[Line], peers: Sequence[str]) -> None:
    def row(line: Line) -> list[object]:
        memory = [f"{line.timings[name].megabytes:,.0f}" for name in ("treeopt", line.best_peer)]
        name = f"`{line.model}`" + (" (held out)" if models.is_held_out(line.model) else "")
        times = [line.timings[contender] for contender in (*OURS, *peers)]
        return [name, *times, line.ratio() or "", " / ".join(memory)]

    header = ["Seconds to a proof", *OURS, *peers, "Ratio", "Peak MB, treeopt / best peer"]
    harness.print_table(header, map(row, lines))
    notes: dict[str, list[str]] = {}
    for line in lines:
        for timing in line.timings.values():
            if timing.note:
                notes.setdefault(timing.note, []).append(f"`{line.model}`")
    for note, names in notes.items():
        print(f"{', '.join(names)}: {note}.\n")


def print_means(lines: Sequence[Line]) -> None:
    groups: dict[str, list[Line]] = {}
    for line in lines:
        width = "Over 100 features" if models.is_wide(line.model) else "Few features"
        use = "held out" if models.is_held_out(line.model) else "tuned on"
        if all(line.ratio(ours) for ours in OURS):
            groups.setdefault(f"{width}, {use}", []).append(line)
    rows = [
        [
            label,
            len(group),
            *(harness.geometric_mean([line.ratio(ours) for line in group]) for ours in OURS),
            min(line.ratio() for line in group),
        ]
        for label, group in sorted(groups.items())
    ]
    harness.print_table(["Geometric mean of the ratio", "Models", *OURS, "Least ratio"], rows)


def plot(lines: Sequence[Line], path: Path) -> None:
    from matplotlib.figure import Figure

    styles = dict(
        zip(["treeopt", *PEERS], zip("os^D", ["C3", "C0", "C2", "C4"], strict=True), strict=True)
    )
    figure = Figure(figsize=(8, 1.4 + 0.24 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for row, line in enumerate(lines):
        pair = {name: line.timings[name] for name in ("treeopt", line.best_peer)}
        axes.plot([timing.seconds for timing in pair.values()], [row, row], color="0.75")
        for name, timing in reversed(pair.items()):
            marker, colour = styles[name]
            axes.plot(
                timing.seconds, row, marker, color=colour, mfc=colour if timing.proved else "w"
            )
    for name, (marker, colour) in styles.items():
        if name == "treeopt" or any(name == line.best_peer for line in lines):
            axes.plot([], [], marker, color=colour, label=name)
    axes.set_yticks(range(len(lines)), [line.model for line in lines], fontsize=8)
    axes.set(xscale="log", ylim=(len(lines) - 0.4, -0.6))
    axes.set_xlabel("Seconds to a proof, for treeopt and the best peer (hollow: stopped first)")
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_race_options(parser)
    parser.add_argument("--models", nargs="+", default=models.ALL, help="any names; see models.py")
    for flag, subset in {"--quick": models.QUICK, "--study": models.STUDY}.items():
        text = ", ".join(subset)
        parser.add_argument(flag, dest="models", action="store_const", const=subset, help=text)
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument(
        "--race", action="store_true", help="stop each peer at the fastest one's time"
    )
    parser.add_argument("--plot", type=Path, help="where to write the plot")
    options = parser.parse_args()

    stopwatch = Stopwatch(options)
    lines = [
        measure(name, stopwatch, options) for name in harness.selected(options.models, options)
    ]
    print_times(lines, options.peers)
    print_means(lines)
    if options.plot:
        plot(lines, options.plot)
    failures = [text for line in lines for text in harness.contradictions(*line)]
    harness.finish(failures, "All values and bounds agree.")


if __name__ == "__main__":
    main()
