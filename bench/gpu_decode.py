"""Time decode steps on a Hopper card beside PyTorch and the read floor, and make the table and the chart."""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from shapes import SHAPES, time_headrace

# A model, a batch and a context.
CASES = [
    ("SmolLM2-135M", 1, 128),
    ("Qwen2.5-0.5B", 1, 128),
    ("Llama-3.2-1B", 1, 128),
    ("Llama-3.2-1B", 8, 128),
    ("Llama-3.2-1B", 1, 4096),
    ("Qwen3-1.7B", 1, 128),
    ("Llama-2-7B", 1, 128),
    ("Llama-3.1-8B", 1, 128),
    ("Llama-3.1-8B", 8, 128),
    ("Llama-3.1-8B", 1, 4096),
    ("Llama-3.1-8B", 1, 32768),
    ("Qwen3-8B", 1, 128),
]


@dataclass(frozen=True)
class Row:
    card: str
    model: str
    batch: int
    context: int
    read_ceiling_gb_s: float
    floor_ms: float
    headrace_ms: float
    torch_ms: float


def measure(model: str, batch: int, context: int) -> Row:
    from torch_step import time_torch  # here, since drawing needs no PyTorch

    ours = time_headrace(SHAPES[model], "--device", "cuda", "--batch", batch, "--context", context)
    ceiling = ours["read_ceiling_gb_s"]
    floor = ours["bytes_per_step"] / ceiling / 1e6
    theirs = time_torch(SHAPES[model], batch, context)
    return Row(ours["device_name"], model, batch, context, ceiling, floor, ours["ms_per_step"], theirs)


def print_table(rows: list[Row]) -> None:
    print(
        f"{rows[0].card}, whose read ceiling is {rows[0].read_ceiling_gb_s:.0f} GB/s. Times are ms a step.\n"
    )
    print(
        "| Model's shapes | Batch | Context | Headrace | Floor | Floor's share | PyTorch |\n"
        + "|---" * 7
        + "|"
    )
    for row in rows:
        print(
            f"| {row.model} | {row.batch} | {row.context:,} | {row.headrace_ms:.3f} | {row.floor_ms:.3f} "
            f"| {row.floor_ms / row.headrace_ms:.0%} | {row.torch_ms:.3f} |"
        )


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib import pyplot  # here, since measuring needs no Matplotlib

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.36 * len(rows)), layout="constrained")
    for offset, label, colour, times in (
        (-0.2, "Headrace", "#1f6fb2", [row.headrace_ms for row in rows]),
        (0.2, "PyTorch in a CUDA graph", "#b0b0b0", [row.torch_ms for row in rows]),
    ):
        shares = [100 * row.floor_ms / time for row, time in zip(rows, times, strict=True)]
        bars = axes.barh([i + offset for i in range(len(rows))], shares, 0.4, label=label, color=colour)
        axes.bar_label(bars, [f"{time:.2f} ms" for time in times], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{r.model}, batch {r.batch}, context {r.context:,}" for r in rows])
    axes.set(
        xlim=(0, 110), ylim=(len(rows) - 0.5, -0.5), xlabel=f"% of the read ceiling of an {rows[0].card}"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the chart; needs Matplotlib")
    parser.add_argument("--save", type=Path, metavar="FILE.json", help="keep the figures")
    parser.add_argument(
        "--load", type=Path, metavar="FILE.json", help="use kept figures, and measure nothing"
    )
    options = parser.parse_args()
    if options.load:
        rows = [Row(**fields) for fields in json.loads(options.load.read_text())]
    else:
        rows = [measure(*case) for case in CASES]
    print_table(rows)
    if options.save:
        options.save.write_text(json.dumps([asdict(row) for row in rows], indent=1))
    if options.chart:
        draw(rows, options.chart)


if __name__ == "__main__":
    main()
