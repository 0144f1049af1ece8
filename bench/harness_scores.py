"""Score a model with lm-evaluation-harness, through a Headrace server and through transformers.

    pip install 'lm-eval[api]' torch transformers accelerate
    python bench/harness_scores.py docs/internals/engine.md

Both tasks are made from the text's paragraphs, so nothing is downloaded but the model. One picks a
paragraph's ending out of four, and the other is the paragraphs' perplexity.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import lm_eval

from serve_pressure import serving

CHOICES = 4


def tasks_of(paragraphs: list[str], folder: Path) -> list[dict[str, Any]]:
    def local(name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
        path = folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        files = {"data_files": {"test": str(path)}, "cache_dir": str(folder)}
        return {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}

    words = [paragraph.split() for paragraph in paragraphs]
    endings = [" ".join(own[20:26]) for own in words]
    questions = [
        {
            "start": " ".join(own[:20]),
            "endings": [endings[(i + j - i % CHOICES) % len(words)] for j in range(CHOICES)],
            "answer": i % CHOICES,
        }
        for i, own in enumerate(words)
    ]
    return [
        local("endings", questions)
        | {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
        | {"doc_to_text": "start", "doc_to_choice": "endings", "doc_to_target": "answer"},
        local("perplexity", [{"text": paragraph} for paragraph in paragraphs])
        | {"output_type": "loglikelihood_rolling", "metric_list": [{"metric": "bits_per_byte"}]}
        | {"doc_to_text": "", "doc_to_target": "text"},
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a file of UTF-8 text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto", help="of the server")
    parser.add_argument("--paragraphs", type=int, default=24, help="default: %(default)s")
    options = parser.parse_args()

    blocks = [" ".join(block.split()) for block in options.text.read_text("utf-8").split("\n\n")]
    paragraphs = [own for own in blocks if own[:1].isalpha() and len(own.split()) >= 26][: options.paragraphs]
    if len(paragraphs) < CHOICES:
        parser.error(f"the text needs {CHOICES} paragraphs of 26 words or more")
    flags = (f"--device={options.device}", "--max-context=2048")
    with tempfile.TemporaryDirectory() as folder, serving(options.model, *flags, random=False) as (port, _):
        url = f"http://127.0.0.1:{port}/v1/completions"
        for backend, arguments in {
            "local-completions": {"model": options.model, "base_url": url},
            "hf": {"pretrained": options.model, "dtype": "float32", "device": "cpu"},
        }.items():
            tasks = tasks_of(paragraphs, Path(folder))
            scores = lm_eval.simple_evaluate(backend, arguments, tasks, batch_size=8, bootstrap_iters=0)
            results = scores["results"]
            print(
                f"{backend}: accuracy {results['endings']['acc,none']:.4f}, "
                f"{results['perplexity']['bits_per_byte,none']:.4f} bits per byte",
                flush=True,
            )


if __name__ == "__main__":
    main()
