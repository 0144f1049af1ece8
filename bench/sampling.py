"""What each sampling setting adds to the time between tokens, over HTTP.

    python bench/sampling.py --clients 1 32

The model has random weights and a made-up vocabulary of its own size. One server answers all the settings
in turn, and greedy decoding is timed first and last.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from headrace._cli import bench_serve
from shapes import SHAPES, model_folder

_ITEM = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["river", "lake"]},
        "depth": {"type": "integer", "minimum": 0, "maximum": 999},
    },
    "required": ["kind", "depth"],
    "additionalProperties": False,
}
# Random weights seldom close a string, so the structure comes first.
_SCHEMA = {
    "type": "object",
    "properties": {
        "items": {"type": "array", "items": _ITEM, "minItems": 3, "maxItems": 3},
        "notes": {"type": "string"},
    },
    "required": ["items", "notes"],
    "additionalProperties": False,
}
SETTINGS: dict[str, dict[str, object]] = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "min-p": {"temperature": 0.8, "min_p": 0.05},
    "penalties": {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    "5 log-probabilities": {"logprobs": 5},
    "JSON schema": {"structured_outputs": {"json": _SCHEMA}},
    "greedy again": {},
}


def write_tokenizer(folder: Path, size: int) -> None:
    """Bytes, and random words of up to nine letters, most of which start with a space."""
    draw = random.Random(0)
    tokens = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    while len(tokens) < size - 1:
        word = "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9)))
        tokens[draw.choice(("Ġ", "Ġ", "")) + word] = None
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))


def time_settings(url: str, options: argparse.Namespace) -> None:
    options.settings = {}
    asyncio.run(bench_serve.time_requests(url, options))  # so that all settings find the same prompts cached
    greedy = None
    for name, options.settings in SETTINGS.items():
        requests = asyncio.run(bench_serve.time_requests(url, options))
        gaps = [1e3 * (b - a) for times in requests for a, b in itertools.pairwise(times[1:])]
        mean = statistics.fmean(gaps)
        greedy = greedy or mean
        print(
            f"{options.clients:4} clients  {name:20} mean {mean:7.3f} ms  {mean / greedy - 1:+6.1%}"
            f"  median {statistics.median(gaps):7.3f} ms",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=SHAPES, default="Llama-3.1-8B")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 32])
    given, rest = parser.parse_known_args()  # the rest are flags of `bench serve`
    serve = argparse.ArgumentParser()
    bench_serve.configure(serve)
    with model_folder(SHAPES[given.model]) as folder:
        write_tokenizer(Path(folder), SHAPES[given.model].vocab)
        options = serve.parse_args([folder, "--random-weights", f"--clients={max(given.clients)}", *rest])
        with bench_serve.own_server(options) as (url, device):
            print(device)
            for options.clients in given.clients:
                time_settings(url, options)


if __name__ == "__main__":
    main()
