"""Time decode steps at each batch size on an H200, and draw them beside vLLM's."""

import argparse
import json
from pathlib import Path

from shapes import SHAPES, time_headrace

# vLLM 0.26.0 at its defaults, in ms a step at context 128, by model and batch. They are from another run.
VLLM = {
    "Llama-3.2-1B": {1: 1.41, 8: 1.53, 64: 2.16},
    "Llama-3.1-8B": {1: 4.82, 8: 4.84, 16: 4.92, 32: 5.27, 64: 5.73, 256: 10.2},
    "Qwen3-30B-A3B": {1: 4.08, 8: 8.88, 16: 12.5, 64: 17.6},
}

Times = dict[str, list[float]]  # ours, in the order of VLLM's batches


def measure() -> Times:
    return {
        model: [time_headrace(SHAPES[model], "--device", "cuda", "--batch", b)["ms_per_step"] for b in theirs]
        for model, theirs in VLLM.items()
    }


def draw(times: Times, path: Path) -> None:
    from matplotlib import pyplot  # here, since measuring needs no Matplotlib

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    widths = [len(theirs) for theirs in VLLM.values()]
    figure, panels = pyplot.subplots(1, len(VLLM), figsize=(9, 3), width_ratios=widths, layout="constrained")
    for axes, (model, theirs) in zip(panels, VLLM.items(), strict=True):
        for offset, label, colour, own in (
            (-0.2, "Headrace", "#1f6fb2", times[model]),
            (0.2, "vLLM 0.26, in another run", "#b0b0b0", list(theirs.values())),
        ):
            bars = axes.bar([i + offset for i in range(len(own))], own, 0.4, label=label, color=colour)
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
        axes.set_xticks(range(len(theirs)), list(map(str, theirs)))
        axes.set(title=model, xlabel="batch")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("ms a step on an H200; lower is better")
    panels[1].legend(loc="upper left", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw the chart; needs Matplotlib")
    parser.add_argument("--load", type=Path, metavar="FILE.json", help="use the output of an earlier run")
    options = parser.parse_args()
    times: Times = json.loads(options.load.read_text()) if options.load else measure()
    print(json.dumps(times))
    if options.chart:
        draw(times, options.chart)


if __name__ == "__main__":
    main()
