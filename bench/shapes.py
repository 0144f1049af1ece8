"""The shapes of some published models, and timing Headrace on them."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Shape:
    kind: str
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head: int
    vocab: int
    tied: bool

    def config(self) -> dict[str, object]:
        return {
            "model_type": self.kind,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head,
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 131072,
        }


SHAPES = {
    "SmolLM2-135M": Shape("llama", 576, 1536, 30, 9, 3, 64, 49152, tied=True),
    "Qwen2.5-0.5B": Shape("qwen2", 896, 4864, 24, 14, 2, 64, 151936, tied=True),
    "Llama-3.2-1B": Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256, tied=True),
    "Qwen3-1.7B": Shape("qwen3", 2048, 6144, 28, 16, 8, 128, 151936, tied=True),
    "Llama-2-7B": Shape("llama", 4096, 11008, 32, 32, 32, 128, 32000, tied=False),
    "Llama-3.1-8B": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, tied=False),
    "Qwen3-8B": Shape("qwen3", 4096, 12288, 36, 32, 8, 128, 151936, tied=False),
}


def run_headrace(*arguments: object) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "headrace", *map(str, arguments)], capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout


def bench(*arguments: object) -> dict[str, Any]:
    """What `headrace bench ... --json` prints."""
    figures: dict[str, Any] = json.loads(run_headrace("bench", *arguments, "--json"))
    return figures


def time_headrace(shape: Shape, *flags: object, benchmark: str = "decode") -> dict[str, Any]:
    """Likewise for a model with random weights, whose steps are greedy."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape.config()))
        return bench(benchmark, folder, "--random-weights", *flags)
