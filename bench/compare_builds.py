"""Time two builds in turn on one card, and fail if the second is slower than the first."""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from shapes import SHAPES, package_folder, time_headrace


@dataclass(frozen=True)
class Case:
    model: str
    benchmark: str
    flags: tuple[str, ...] = ()

    def milliseconds(self, package: Path, device: str) -> float:
        figures = time_headrace(
            SHAPES[self.model], *self.flags, "--device", device, benchmark=self.benchmark, package=package
        )
        return float(figures["ms_per_step" if self.benchmark == "decode" else "ms"])


CASES = {
    "1B": Case("Llama-3.2-1B", "decode"),
    "8B": Case("Llama-3.1-8B", "decode"),
    "30B-A3B": Case("Qwen3-30B-A3B", "decode"),
    "8B-prompt": Case("Llama-3.1-8B", "prefill", ("--tokens", "2048")),
}


def measure(
    names: list[str], builds: list[Path], device: str, seconds: float
) -> dict[str, list[list[float]]]:
    """For each case, the times of each build. After the first round, another starts only if it will fit."""
    times: dict[str, list[list[float]]] = {name: [[] for _ in builds] for name in names}
    deadline = time.monotonic() + seconds
    order = list(enumerate(builds))
    while True:
        start = time.monotonic()
        for name in names:
            for side, build in order:
                times[name][side].append(CASES[name].milliseconds(build, device))
                print(f"{name}, {build}: {times[name][side][-1]:.4f} ms", file=sys.stderr, flush=True)
        order.reverse()  # so that neither build always finds the card as the other has left it
        end = time.monotonic()
        if end + (end - start) > deadline:
            return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("before", type=package_folder, help="a folder with the headrace package, such as build/dev/python")
    add("after", type=package_folder, help="likewise")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--device", default="cuda")
    add("--seconds", type=float, default=240, help="the time to spend (default: %(default)s)")
    add("--tolerance", type=float, default=1, metavar="PERCENT", help="(default: %(default)s)")
    options = parser.parse_args()

    times = measure(options.cases, [options.before, options.after], options.device, options.seconds)
    print("| Case | Runs | Before, ms | After, ms | Change | Spread |\n" + "|---" * 6 + "|")
    slower = []
    for name, sides in times.items():
        before, after = map(statistics.median, sides)
        change, spread = after / before - 1, max(max(side) / min(side) - 1 for side in sides)
        print(f"| {name} | {len(sides[0])} | {before:.4f} | {after:.4f} | {change:+.2%} | {spread:.2%} |")
        if 100 * change > options.tolerance:
            slower.append(name)
    if slower:
        sys.exit(f"slower by over {options.tolerance:g}%: {', '.join(slower)}")


if __name__ == "__main__":
    main()
