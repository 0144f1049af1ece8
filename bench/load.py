"""A model with random weights under load. MODEL is a folder with a config.json, or one of the shapes' names.

    python bench/load.py throughput Llama-3.1-8B
    python bench/load.py waits Llama-3.1-8B

`throughput` gives LLM.generate a list of prompts. `waits` starts a server with an empty cache of programs,
and times its start. At once, and again when it has compiled everything, some clients decode while one long
prompt comes, and then a crowd of clients arrives.
"""

import argparse
import itertools
import os
import random
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from headrace import LLM
from serve_pressure import Client, Clients, request, serving
from shapes import SHAPES, model_folder

DRAW = random.Random(0)


def prompt_of(length: int) -> list[int]:
    """Next to nothing of it is in the prefix cache."""
    return DRAW.choices(range(256), k=length)


def throughput(folder: str, options: argparse.Namespace) -> None:
    llm = LLM(folder, random_weights=True, device=options.device, weights=options.weights)
    for run in range(options.runs):
        prompts = [prompt_of(options.prompt) for _ in range(options.prompts)]
        start = time.perf_counter()
        answers = llm.generate(prompts, max_tokens=options.tokens, ignore_eos=True, temperature=0)
        seconds = time.perf_counter() - start
        rate = sum(len(answer.output_ids) for answer in answers) / seconds
        print(f"{seconds:.2f} s, {rate:.0f} tokens/s{'' if run else ', with the compiles'}", flush=True)


def ask(clients: Clients, prompt: int, tokens: int) -> Client:
    body = {"prompt": prompt_of(prompt), "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return clients.send(request("/v1/completions", body | {"stream": True}))


def poll_until(clients: Clients, each: list[Client], chunks: int) -> None:
    while not all(client.is_done or client.chunks >= chunks for client in each):
        clients.poll()
    if any(client.status != b"200" for client in each):
        raise SystemExit(f"the server answered with {sorted({client.status.decode() for client in each})}")


def gaps_ms(each: list[Client], start: float, end: float) -> list[float]:
    pairs = (pair for client in each for pair in itertools.pairwise(client.times))
    return [1e3 * (b - a) for a, b in pairs if b > start and a < end]


def long_prompt(port: int, options: argparse.Namespace) -> str:
    clients = Clients(port)
    decoding = [ask(clients, 64, options.tokens) for _ in range(options.clients)]
    poll_until(clients, decoding, 8)
    long = ask(clients, options.prompt, 1)
    poll_until(clients, [long], 1)
    end = long.times[-1]
    if any(client.is_done for client in decoding):
        raise SystemExit("a client's answer ended before the long prompt did; raise --tokens")
    poll_until(clients, [*decoding, long], options.tokens + 2)
    gaps = gaps_ms(decoding, long.start, end)
    return (
        f"a prompt of {options.prompt} takes {1e3 * (end - long.start):.0f} ms; meanwhile the gaps of "
        f"{options.clients} clients have a median of {statistics.median(gaps):.1f} ms, "
        f"and the longest is {max(gaps):.1f} ms"
    )


def crowd(port: int, options: argparse.Namespace) -> str:
    clients = Clients(port)
    each = [ask(clients, 16, 64) for _ in range(options.crowd)]
    poll_until(clients, each, 66)
    start, end = each[0].start, max(client.times[-1] for client in each)
    return (
        f"{options.crowd} clients take {1e3 * (end - start):.0f} ms, "
        f"and the longest wait for a token is {max(gaps_ms(each, start, end)):.1f} ms"
    )


def wait_until_quiet(pid: int) -> None:
    def ticks() -> int:
        return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    before = -1000
    while (now := ticks()) - before > 10:
        before = now
        time.sleep(0.5)


def waits(folder: str, options: argparse.Namespace) -> None:
    flags = (f"--device={options.device}", f"--weights={options.weights}", "--log-level=warning")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HEADRACE_CACHE"] = cache
        start = time.perf_counter()
        with serving(Path(folder), *flags) as (port, pid):
            print(f"listening after {time.perf_counter() - start:.1f} s", flush=True)
            print(f"  {long_prompt(port, options)}\n  {crowd(port, options)}", flush=True)
            wait_until_quiet(pid)
            print(f"all compiled after {time.perf_counter() - start:.1f} s", flush=True)
            for _ in range(options.runs):
                print(f"  {long_prompt(port, options)}\n  {crowd(port, options)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cases = parser.add_subparsers(required=True)
    for case, counts in (
        (throughput, {"prompts": 256, "prompt": 1024, "tokens": 128, "runs": 2}),
        (waits, {"clients": 8, "prompt": 8192, "tokens": 256, "crowd": 256, "runs": 2}),
    ):
        own = cases.add_parser(case.__name__)
        own.set_defaults(case=case)
        own.add_argument("model", metavar="MODEL")
        own.add_argument("--device", default="auto")
        own.add_argument("--weights", default="auto")
        for name, default in counts.items():
            own.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"default: {default}")
    options = parser.parse_args()
    shape = SHAPES.get(options.model)
    with model_folder(shape) if shape else nullcontext(options.model) as folder:
        options.case(folder, options)


if __name__ == "__main__":
    main()
