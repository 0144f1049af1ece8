"""Look for what is slow: time every model family, format and operator on shapes that nobody has tuned to.

A decode step is compared with its floor, and an operator with PyTorch. The table has the worst first.
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import sweep_models
from sweep_case import Result, Sweep


def measure(sweep: Sweep, parts: list[str]) -> Iterator[Result]:
    if "operators" in parts:
        import sweep_operators  # here, since the models need no PyTorch

        yield from sweep_operators.measure(sweep)
    if "models" in parts:
        yield from sweep_models.measure(sweep)


def print_table(results: list[Result]) -> None:
    print("| Case | ms | Beside | Its ms | Share |\n" + "|---" * 5 + "|")
    for result in sorted(results, key=lambda result: result.share):
        if result.error:
            print(f"| {result.name} | | failed: {result.error} | | |")
        else:
            print(
                f"| {result.name} | {result.ms:.4g} | {result.beside} | {result.its_ms:.4g} "
                f"| {result.share:.0%} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="?", choices=("operators", "models"), help="only these (default: both)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU takes small shapes and one thread")
    add("--only", type=re.compile, default="", metavar="REGEX", help="the cases whose names match")
    add("--seconds", type=float, default=480, help="start nothing after this time (default: %(default)s)")
    add("--save", type=Path, metavar="FILE.jsonl", help="add each result at once, and skip those that it has")
    add("--jobs", type=int, default=12, help="the cases to prepare at one time (default: %(default)s)")
    add("--memory", type=float, default=70, metavar="GB", help="for those models (default: %(default)s)")
    add("--torch-compile", action="store_true", help="compare chains of operators with torch.compile")
    add("--shape", type=int, nargs=2, metavar=("ROWS", "COLS"), help="the operators' only size")
    options = parser.parse_args()
    if options.shape and (options.shape[0] < 2 or options.shape[1] < 256 or options.shape[1] % 64 != 0):
        parser.error("--shape needs at least 2 rows and 256 columns, and a multiple of 64 columns")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")

    lines = options.save.read_text().splitlines() if options.save and options.save.exists() else []
    saved = (Result(**json.loads(line)) for line in lines)
    results = {r.name: r for r in saved if r.device == options.device and options.only.search(r.name)}
    done = {name for name, result in results.items() if not result.error}
    sweep = Sweep(
        device=options.device,
        wants=lambda name: name not in done and options.only.search(name) is not None,
        deadline=time.monotonic() + options.seconds,
        jobs=options.jobs,
        memory_bytes=options.memory * 1e9,
        compiles_torch=options.torch_compile,
        shape=tuple(options.shape) if options.shape else None,
    )
    try:
        for result in measure(sweep, [options.parts] if options.parts else ["operators", "models"]):
            results[result.name] = result
            print(f"{result.name}: {result.error or f'{result.share:.0%}'}", file=sys.stderr, flush=True)
            if options.save:
                with options.save.open("a") as file:
                    print(json.dumps(asdict(result)), file=file)
    finally:
        print_table(list(results.values()))
    if sweep.is_over():
        print("\nThe time ran out. With --save, the same command goes on from here.")
    if any(result.error for result in results.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
