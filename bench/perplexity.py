"""Print a model's perplexity on a text, under each of the given values of `weights` and `kv_cache`.

The text is cut into windows that are scored apart. Every token but a window's first is scored, by a decode
step that follows the tokens before it.
"""

import argparse
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from headrace import LLM
from headrace._options import KV_CACHES, WEIGHTS
from headrace._source import Source


def losses(llm: LLM, window: list[int]) -> Iterator[float]:
    """The prefix cache holds each prompt but for its last token, so each call is one step."""
    for end in range(1, len(window)):
        logits = llm.generate(window[:end], max_tokens=1, logits=True).logits
        assert logits is not None
        yield float(np.logaddexp.reduce(logits[0].astype(np.float64)) - logits[0, window[end]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a file of UTF-8 text")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--weights", nargs="+", choices=WEIGHTS, default=["auto", "fp8", "int4"])
    add("--kv-cache", nargs="+", choices=KV_CACHES, default=["bf16"])
    add("--device", default="auto")
    add("--tokens", type=int, default=4096, help="from the start of the text (default: %(default)s)")
    add("--window", type=int, default=512, help="tokens (default: %(default)s)")
    options = parser.parse_args()

    source = Source(options.model)
    source.fetch_tokenizer()
    tokenizer = Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    ids = tokenizer.encode(options.text.read_text("utf-8"), add_special_tokens=False).ids[: options.tokens]
    if min(len(ids), options.window) < 2:
        parser.error("the text and a window need at least two tokens")
    windows = [ids[start : start + options.window] for start in range(0, len(ids), options.window)]
    for weights, kv_cache in itertools.product(options.weights, options.kv_cache):
        llm = LLM(
            options.model,
            device=options.device,
            max_context=options.window,
            weights=weights,
            kv_cache=kv_cache,
        )
        scored = [loss for window in windows for loss in losses(llm, window)]
        perplexity = math.exp(sum(scored) / len(scored))
        print(f"{weights:5} {kv_cache:5} {perplexity:8.3f} on {len(scored)} tokens, {llm.device}")


if __name__ == "__main__":
    main()
