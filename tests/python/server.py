"""Running `headrace serve` on a free port of the loopback address."""

import http.client
import json
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai

from command import PATIENCE, finish, start

GREEDY = {"temperature": 0}


class Server:
    def __init__(self, url, process=None, key="none"):
        self.url, self.process = url, process
        self.key = key
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)

    def chat(self, content="Hi", model="m", **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(model=model, messages=messages, **GREEDY | options)

    def complete(self, prompt, model="m", **options):
        return self.client.completions.create(model=model, prompt=prompt, **GREEDY | options)

    def send(self, path, body=None, method=None, headers=None):
        """Returns the connection, with the response unread."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=PATIENCE)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, {"Authorization": f"Bearer {self.key}"} | (headers or {}))
        return connection

    def ask(self, path, body=None):
        connection = self.send(path, body)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text

    def metrics(self):
        lines = (line.rsplit(" ", 1) for line in self.ask("/metrics")[1].splitlines() if line[0] != "#")
        return {name.removeprefix("headrace_"): float(value) for name, value in lines}

    def wait_for(self, **wanted):
        until(lambda: wanted.items() <= self.metrics().items())

    def wait_until_idle(self):
        self.wait_for(running=0, waiting=0, kv_pages_free=self.metrics()["kv_pages"])


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(model, *flags, key=None, code=0, **options):
    process = start(
        "serve", model, "--port=0", "--name=m", *flags, *([f"--api-key={key}"] if key else []), **options
    )
    try:
        said = ""
        while "listening on " not in said:
            line = process.stderr.readline().decode()
            assert line, said
            said += line
        server = Server(said.split()[-1], process, key or "none")
        with server.client:
            yield server
        process.terminate()
        result = finish(process)
        assert result.returncode == code
        server.log = result.stderr
    finally:
        process.kill()
