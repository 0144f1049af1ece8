"""What the server's Python side can take, on a tiny model with a real tokenizer.

    python bench/serve_pressure.py TOKENIZER_MODEL [--device cuda]

First the tokens a second that reach 256 streaming clients. Then, while each of several heavy requests runs,
the worst gap in another stream and the slowest /health. The clients are bare sockets, which cost little.
"""

import argparse
import itertools
import json
import re
import resource
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace._source import Source

CLIENTS, TOKENS = 256, 512
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def write_model(folder: Path, tokenizer_model: str, vocab: int | None) -> int:
    """Returns the size of its vocabulary, which by default is the tokenizer's."""
    source = Source(tokenizer_model)
    source.fetch_tokenizer()
    for path in source.folder.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    vocab = vocab or int(json.loads((source.folder / "config.json").read_text())["vocab_size"])
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = {"model_type": "llama", "vocab_size": vocab, "max_position_embeddings": 1 << 16, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return vocab


@contextmanager
def serving(model: Path | str, *flags: str, random: bool = True) -> Iterator[tuple[int, int]]:
    """Yields the port and the process's id."""
    command = [sys.executable, "-m", "headrace", "serve", str(model), "--port=0", *flags]
    command += ["--random-weights"] if random else []
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            said = ""
            while not (found := re.search(r"listening on .*:(\d+)\n", said)):
                time.sleep(0.1)
                said = Path(f"/proc/self/fd/{log.fileno()}").read_text()
                if server.poll() is not None:
                    sys.exit(said)
            yield int(found[1]), server.pid
        finally:
            server.kill()


def request(path: str, body: dict[str, Any] | None = None) -> bytes:
    data = b"" if body is None else json.dumps(body).encode()
    head = f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nHost: h\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


@dataclass
class Client:
    unsent: memoryview
    start: float = field(default_factory=time.perf_counter)
    times: list[float] = field(default_factory=list)  # at which something came
    status: bytes = b""
    chunks: int = 0
    is_done: bool = False


class Clients:
    def __init__(self, port: int) -> None:
        self._port = port
        self._selector = selectors.DefaultSelector()

    def send(self, data: bytes) -> Client:
        connection = socket.create_connection(("127.0.0.1", self._port))
        connection.setblocking(False)
        client = Client(memoryview(data))
        self._selector.register(
            connection, selectors.EVENT_READ | selectors.EVENT_WRITE, (connection, client)
        )
        return client

    def poll(self) -> None:
        for key, events in self._selector.select(0.005):
            connection, client = key.data
            if events & selectors.EVENT_READ:
                data = connection.recv(1 << 18)
                client.times.append(time.perf_counter())
                client.status = client.status or data[9:12]
                client.chunks += data.count(b'"finish_reason"')
                client.is_done = not data or client.status != b"200"
                if client.is_done:
                    self._selector.unregister(connection)
                    connection.close()
            else:
                client.unsent = client.unsent[connection.send(client.unsent[: 1 << 18]) :]
                if not client.unsent:
                    self._selector.modify(connection, selectors.EVENT_READ, key.data)


def thread_seconds(pid: int) -> float:
    """The processor time of a process's main thread, which runs the event loop."""
    fields = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / 100


def measure_throughput(port: int, pid: int) -> None:
    clients, busy, start = Clients(port), thread_seconds(pid), time.perf_counter()
    body = CHAT | {"stream": True, "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
    streams = [clients.send(request("/v1/chat/completions", body)) for _ in range(CLIENTS)]
    while not all(stream.is_done for stream in streams):
        clients.poll()
    seconds, tokens = time.perf_counter() - start, sum(stream.chunks - 1 for stream in streams)
    cost = 1e6 * (thread_seconds(pid) - busy) / tokens
    print(
        f"{CLIENTS} streams: {tokens} tokens at {tokens / seconds:.0f} a second; {cost:.1f} µs of Python each"
    )


def heavy_requests(vocab: int) -> dict[str, list[bytes]]:
    def chat(**fields: object) -> bytes:
        return request("/v1/chat/completions", CHAT | {"max_tokens": 4} | fields)

    def schema(value: object) -> bytes:
        return chat(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": value}})

    chain = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(1200)}
    long = [{"role": "user", "content": "A river runs. " * 277_000}]
    return {
        "nothing": [chat(max_tokens=500, ignore_eos=True)],
        "the first schema": [schema({"type": "object"})],
        "a chain of 1,200 $refs": [schema({"$defs": chain | {"d1200": {}}, "$ref": "#/$defs/d0"})],
        "n 32, 500 tokens, top_logprobs 20": [
            chat(n=32, max_tokens=500, ignore_eos=True, logprobs=True, top_logprobs=20)
        ],
        "a whole logit_bias, n 128": [chat(n=128, logit_bias=dict.fromkeys(map(str, range(vocab)), 1))],
        "20 bodies of 3.7 MiB": [chat(messages=long)] * 20,
        "50,000 messages": [chat(messages=[{"role": "user", "content": "a"}] * 50_000)],
        "a body of 20 MB": [chat(messages=long * 5)],
    }


def measure_gaps(port: int, vocab: int) -> None:
    print(f"{'while this runs':36}{'status':>9}{'takes, ms':>11}{'stream, ms':>12}{'/health, ms':>13}")
    for name, requests in heavy_requests(vocab).items():
        clients = Clients(port)
        stream = clients.send(request("/v1/chat/completions", CHAT | {"stream": True, "ignore_eos": True}))
        while stream.chunks < 10:
            clients.poll()
        first, heavy = len(stream.times) - 1, list(map(clients.send, requests))
        probes = [clients.send(request("/health"))]
        while not all(client.is_done for client in (*heavy, probes[-1])):
            if probes[-1].is_done and time.perf_counter() > probes[-1].start + 0.01:
                probes.append(clients.send(request("/health")))
            clients.poll()
        times = [*stream.times[first:], time.perf_counter()]
        gap = max(later - earlier for earlier, later in itertools.pairwise(times))
        takes, health = (max(each.times[-1] - each.start for each in group) for group in (heavy, probes))
        statuses = b",".join(sorted({client.status for client in heavy})).decode()
        print(f"{name:36}{statuses:>9}{1e3 * takes:11.0f}{1e3 * gap:12.0f}{1e3 * health:13.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenizer_model")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    flags = (f"--device={options.device}", "--threads=1", "--kv-memory=256MiB")
    if options.device == "cpu":  # CUDA reserves far more addresses than it uses
        resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
    with tempfile.TemporaryDirectory() as name:
        write_model(folder := Path(name), options.tokenizer_model, vocab=4096)  # so that the engine keeps up
        (template := folder / "short.jinja").write_text("a")  # whose token is among those
        with serving(folder, *flags, f"--chat-template={template}") as (port, pid):
            measure_throughput(port, pid)
        vocab = write_model(folder, options.tokenizer_model, vocab=None)
        with serving(folder, *flags) as (port, _):
            measure_gaps(port, vocab)


if __name__ == "__main__":
    main()
