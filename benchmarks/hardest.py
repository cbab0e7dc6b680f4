"""Run treeopt alone on the models that no peer proves, each in a process of its own."""

from functools import partial

import harness
from harness import Stopwatch, figure
from search import maximum

SECONDS = [("xgb:solubility:6:500", 120), ("ox2:6:350", 600)]
RUNS = 3


def main() -> None:
    parser = harness.argument_parser(__doc__, limit=600)
    harness.add_race_options(parser)
    options = parser.parse_args()
    stopwatch = Stopwatch(options)

    def row(name: str, limit: float, run: int) -> list[object]:
        task = partial(maximum, options.data, name)
        timing = stopwatch.time(f"{name}, run {run}", task, "treeopt", limit)
        numbers = f"{timing.value:.4f}", f"{timing.bound:.4f}", figure(timing.megabytes)
        return [f"`{name}`", limit, timing, *numbers]

    cases = [case for case in SECONDS if harness.selected([case[0]], options)]
    header = ["Model", "Limit, s", "Seconds to a proof", "Value", "Bound", "Peak MB"]
    harness.print_table(header, [row(*case, run) for case in cases for run in range(RUNS)])


if __name__ == "__main__":
    main()
