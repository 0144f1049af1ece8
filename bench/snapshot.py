"""Write what a build compiles into a folder, so that `diff -r` shows what a change has done. Needs no GPU.

The folder gets the text of some programs. With CUDA's cuobjdump and nvdisasm on the PATH, it also gets each
kernel's SASS, and a table of their registers, spills and sizes.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from shapes import SHAPES, Shape, model_folder, package_folder, run_headrace, run_python

SMALL_MIXTURE = Shape("qwen3_moe", 1024, 256, 2, 8, 2, 128, 8192, tied=True, experts=32, top=4)
TINY = Shape("llama", 256, 512, 2, 4, 2, 64, 1024, tied=True)

# A model, and the flags of `headrace compile`.
STEPS = {
    "dense_1b": (SHAPES["Llama-3.2-1B"], "--target h100"),
    "dense_8b": (SHAPES["Llama-3.1-8B"], "--target h200"),
    "dense_biases_batch_16": (SHAPES["Qwen2.5-0.5B"], "--target h200 --batch 16"),
    "dense_batch_32": (SHAPES["Qwen3-1.7B"], "--target h200 --batch 32"),
    "dense_cpu": (SHAPES["SmolLM2-135M"], "--target cpu --sms 4 --batch 2"),
    "experts_30b": (SHAPES["Qwen3-30B-A3B"], "--target h200"),
    "experts_batch_8": (SMALL_MIXTURE, "--target h100 --batch 8"),
    "experts_prompt": (SMALL_MIXTURE, "--target h200 --tokens 512"),
    "prompt_8b": (SHAPES["Llama-3.1-8B"], "--target h200 --tokens 512"),
    "prompt_short": (SHAPES["SmolLM2-135M"], "--target h100 --tokens 16"),
}

# Each is run with a Graph `g` and its input `x`, and leaves its result in `y`.
GRAPHS = {
    "graph_block": """
row, w = g.input("row", (512,)), g.input("w", (512, 512), "bf16")
y = x + g.matmul(g.unary("gelu", g.linear(g.layer_norm(x, row, row, 1e-5), w) + row), w)""",
    "graph_reductions": """
scores = g.softmax(g.matmul(x, g.transpose(x)) * 0.125)
y = g.reduce("mean", scores - g.reduce("max", scores, 1), 0)""",
    "graph_long_softmax": 'y = g.softmax(g.input("long", (2, 20000)))',
}
GRAPH_SCRIPT = """import headrace
g = headrace.Graph()
x = g.input("x", (256, 512))
{}
g.output("y", y)
print(g.check("h200").program, end="")"""


def write_programs(package: Path, folder: Path) -> None:
    for name, (shape, flags) in STEPS.items():
        with model_folder(shape) as model:
            run_headrace("compile", model, *flags.split(), "-o", folder / f"{name}.uops", package=package)
    for name, body in GRAPHS.items():
        (folder / f"{name}.uops").write_text(run_python("-c", GRAPH_SCRIPT.format(body), package=package))


def write_cached_programs(package: Path, folder: Path) -> None:
    """No command prints a step with adapters or with split attention, so these come from the cache."""
    runs = {
        "adapters": "lora {} --batch 4 --threads 2",
        "long_context": "decode {} --random-weights --context 4096 --threads 8",
    }
    for name, command in runs.items():
        with model_folder(TINY) as model, tempfile.TemporaryDirectory() as cache:
            os.environ["HEADRACE_CACHE"] = cache
            run_headrace("bench", *command.format(model).split(), "--device", "cpu", package=package)
            entries = [path.read_text() for path in Path(cache).rglob("*.program")]
        programs = sorted(entry[entry.index("headrace-program") :] for entry in entries)
        (folder / f"{name}.uops").write_text("".join(programs))


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def kernel_name(symbol: str) -> str | None:
    """Of a build of the interpreter, such as `wide_1_traced`. The benchmarks' rivals have none."""
    build = re.search(r"BuildForILj(\d)ELb(\d)EL\w*?4TierE(\d)E", symbol)
    if build is None or "bench" in symbol:
        return None
    streams, traced, tier = map(int, build.groups())
    return f"{('decode', 'batch', 'wide')[tier]}_{streams}{'_traced' if traced else ''}"


def write_kernels(binary: Path, folder: Path) -> str:
    usage = output_of("cuobjdump", "--dump-resource-usage", binary)
    rows = []
    for function in output_of("cuobjdump", "--dump-sass", binary).split("Function : ")[1:]:
        symbol = function.split()[0]
        if (name := kernel_name(symbol)) is None:
            continue
        code = re.findall(r"(?m)^\s+/\*[0-9a-f]+\*/\s+(.*?) ?;", function)
        (folder / f"{name}.sass").write_text("\n".join(code) + "\n")
        ((registers, stack),) = re.findall(rf"{symbol}:\s+REG:(\d+) STACK:(\d+)", usage)
        spills, diverges = (sum(word in line for line in code) for word in ("STL", "BRA.DIV"))
        rows.append(
            f"| {name} | {registers} | {stack} | {spills} | {len(code)} | {16 * len(code)} | {diverges} |\n"
        )
    head = "| Kernel | Registers | Stack bytes | Spill stores | Instructions | Code bytes | BRA.DIV |\n"
    table = head + "|---" * 7 + "|\n" + "".join(sorted(rows))
    (folder / "kernels.md").write_text(table)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("package", type=package_folder, help="a folder with the headrace package, such as build/dev/python")
    add("folder", type=Path, help="where the files go")
    add("--only", choices=("programs", "kernels"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.only != "kernels":
        write_programs(options.package, options.folder)
        write_cached_programs(options.package, options.folder)
    if options.only == "kernels" or (options.only is None and shutil.which("cuobjdump")):
        print(write_kernels(next(options.package.glob("headrace/_core*.so")), options.folder), end="")


if __name__ == "__main__":
    main()
