"""Time CPU decode steps, or a prompt, in turn with llama.cpp: the same shapes and threads."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

from shapes import SHAPES, Shape, time_headrace

MODELS = ("SmolLM2-135M", "Llama-3.2-1B")
# For each value of --weights, the formats of llama.cpp of which the fastest counts.
FORMATS = {"bf16": ("F16", "BF16"), "fp8": ("Q8_0",), "int4": ("Q4_K_M",)}


def write_gguf(shape: Shape, path: Path) -> None:
    """A tied Llama with random float16 weights and no tokenizer."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocab)
    writer.add_tokenizer_model("none")

    random = np.random.default_rng(0)

    def add_matrix(name: str, rows: int, cols: int) -> None:
        values = random.standard_normal((rows, cols), np.float32) / np.float32(cols**0.5)
        writer.add_tensor(f"{name}.weight", values.astype(np.float16))

    hidden, queries, keys = shape.hidden, shape.heads * shape.head, shape.kv_heads * shape.head
    add_matrix("token_embd", shape.vocab, hidden)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    for layer in range(shape.layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(hidden, np.float32))
        for name, rows, cols in (
            ("attn_q", queries, hidden),
            ("attn_k", keys, hidden),
            ("attn_v", keys, hidden),
            ("attn_output", hidden, queries),
            ("ffn_gate", shape.intermediate, hidden),
            ("ffn_up", shape.intermediate, hidden),
            ("ffn_down", hidden, shape.intermediate),
        ):
            add_matrix(f"blk.{layer}.{name}", rows, cols)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_ours(shape: Shape, weights: str, threads: int, prompt: int | None) -> float:
    flags = ("--device", "cpu", "--weights", weights, "--threads", threads)
    if prompt:
        return float(time_headrace(shape, *flags, "--tokens", prompt, benchmark="prefill")["ms"])
    return float(time_headrace(shape, *flags)["ms_per_step"])


def time_llama_cpp(program: str, model: Path, threads: int, prompt: int | None) -> float:
    """Milliseconds for the prompt, or else a step around position 128, with its better attention."""
    work = f"-p {prompt} -n 0 --no-warmup" if prompt else "-p 0 -n 32 -d 112"
    flags = f"{work} -r 1 -fa 0,1 -t {threads} -o json".split()
    done = subprocess.run([program, "-m", model, *flags], capture_output=True, text=True, check=True)
    return min(1000 * (prompt or 1) / float(run["avg_ts"]) for run in json.loads(done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--llama-bench", default="llama-bench", metavar="PATH", help="with llama-quantize beside it")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=int, default=3, help="of which the median counts")
    add("--prompt", type=int, metavar="N", help="time a prompt of this many tokens instead")
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--weights", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args()
    if not (llama_bench := shutil.which(options.llama_bench)):
        parser.error(f"{options.llama_bench} was not found; install llama.cpp or give --llama-bench")
    quantize = Path(llama_bench).with_name("llama-quantize")

    print("| Model's shapes | `--weights` | Headrace | llama.cpp | Its format | Ratio |\n" + "|---" * 6 + "|")
    for model, weights in itertools.product(options.models, options.weights):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "source.gguf")
            write_gguf(SHAPES[model], source)
            files = [Path(folder, f"{name}.gguf") for name in FORMATS[weights]]
            for file in files:
                subprocess.run([quantize, source, file, file.stem], capture_output=True, check=True)
            rounds = [
                [time_ours(SHAPES[model], weights, options.threads, options.prompt)]
                + [time_llama_cpp(llama_bench, file, options.threads, options.prompt) for file in files]
                for _ in range(options.rounds)
            ]
        ours, *others = (statistics.median(times) for times in zip(*rounds, strict=True))
        best, name = min(zip(others, FORMATS[weights], strict=True))
        print(f"| {model} | {weights} | {ours:.1f} | {best:.1f} | {name} | {best / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
