"""Time products, attention and prompts on a Hopper card, each in turn with PyTorch, and print the tables."""

import argparse
import tempfile
from pathlib import Path
from statistics import geometric_mean

import torch

from shapes import SHAPES, bench, time_headrace
from torch_step import time_torch_prompt
from torch_timing import time_attention, time_cublas

# Of Llama-3.1-8B, as N and K: queries, keys and values; output; gate and up; down.
PROJECTIONS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]

PRODUCTS = {
    "squares": [(side, side, side, dtype) for dtype in ("bf16", "tf32") for side in (4096, 8192)],
    "projections": [(m, n, k, "bf16") for m in (128, 512, 2048) for n, k in PROJECTIONS],
    "odd": [(1, n, k, "bf16") for n, k in PROJECTIONS]
    + [
        (3000, 5000, 1000, "bf16"),
        (1000, 3000, 5000, "bf16"),
        (777, 9992, 1112, "bf16"),
        (3000, 5000, 1000, "tf32"),
    ],
}


def print_head(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|")


def products(cases: list[tuple[int, int, int, str]]) -> None:
    print_head("M, N, K", "Type", "µs", "TFLOP/s", "cuBLAS, µs", "Rate against cuBLAS")
    ratios = []
    for m, n, k, dtype in cases:
        ours = bench("gemm", "--shape", f"{m},{n},{k}", "--dtype", dtype, "--device", "cuda")
        theirs = time_cublas(m, n, k, dtype)
        ratios.append(theirs / ours["ms"])
        print(
            f"| {m}, {n}, {k}{', tuned' if ours['tuned'] else ''} | {dtype} | {1e3 * ours['ms']:.1f} "
            f"| {ours['tflops']:.0f} | {1e3 * theirs:.1f} | {ratios[-1]:.3f} |",
            flush=True,
        )
    print(f"\nThe geometric mean is {geometric_mean(ratios):.3f}.")


def attention() -> None:
    print_head("Attention of 4,096 tokens", "µs", "PyTorch, µs", "Rate against PyTorch")
    theirs = time_attention(4096)
    for rows in (4096, 2048):
        ours = sum(
            bench("attention", "--tokens", rows, "--cached", cached, "--device", "cuda")["ms"]
            for cached in range(0, 4096, rows)
        )
        print(
            f"| in chunks of {rows:,} | {1e3 * ours:.1f} | {1e3 * theirs:.1f} | {theirs / ours:.3f} |",
            flush=True,
        )


def prompts() -> None:
    print_head("Model's shapes", "Tokens", "ms", "PyTorch, ms", "Time against PyTorch")
    for model in ("Llama-3.1-8B", "Llama-3.2-1B"):
        for tokens in (128, 2048):
            ours = time_headrace(SHAPES[model], "--tokens", tokens, "--device", "cuda", benchmark="prefill")[
                "ms"
            ]
            theirs = time_torch_prompt(SHAPES[model], tokens)
            print(f"| {model} | {tokens:,} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.3f} |", flush=True)


def steps() -> None:
    """The example's schedule, up to each of its paragraphs."""
    print_head("Step", "TFLOP/s at 4096³")
    paragraphs = (Path(__file__).parents[1] / "examples" / "gemm.schedule").read_text().split("\n\n")
    with tempfile.NamedTemporaryFile() as file:
        for count in range(2, len(paragraphs) + 1):
            Path(file.name).write_text("\n".join(paragraphs[:count]))
            ours = bench("gemm", "--shape", "4096,4096,4096", "--schedule", file.name, "--device", "cuda")
            print(f"| {paragraphs[count - 1].splitlines()[-1]} | {ours['tflops']:.4g} |", flush=True)


def main() -> None:
    others = {"attention": attention, "prompts": prompts, "steps": steps}
    names = [*PRODUCTS, *others]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="of the tables")
    options = parser.parse_args()
    print(torch.cuda.get_device_name())
    for name in options.only:
        if name in PRODUCTS:
            products(PRODUCTS[name])
        else:
            others[name]()


if __name__ == "__main__":
    main()
