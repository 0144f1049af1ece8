"""What an operator needs of a server: its log, CORS, vLLM's flags, and its limits under pressure."""

import http.client
import json
import re
import resource
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from server import serving, until

CHAT = {"messages": [{"role": "user", "content": "a secret"}]}
CPU = ("--device=cpu", "--threads=1", "--max-batch=1")


def connect(server):
    address = urlsplit(server.url)
    return socket.create_connection((address.hostname, address.port), timeout=60)


def test_each_request_is_logged_by_its_id_and_never_with_its_text_or_key(parrot):
    with serving(parrot, *CPU, key="hunter2") as server:
        own = server.send("/v1/chat/completions", CHAT, headers={"X-Request-Id": "abc-1"}).getresponse()
        assert (own.headers["X-Request-Id"], json.load(own)["id"]) == ("abc-1", "chatcmpl-abc-1")
        made = server.send("/a-secret?key=hunter2", headers={"X-Request-Id": "a b"}).getresponse()
        probe = server.send("/health", method="HEAD").getresponse()
        assert (made.status, probe.status, probe.read()) == (404, 200, b"")
        with connect(server) as raw:
            raw.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer hunter2\x1b\x00\r\n\r\n")
            assert b" 400 " in raw.recv(99)
    first, second = server.log.splitlines()
    assert re.search(
        r"INFO id=abc-1 method=POST route=/v1/chat/completions status=200 queue_ms=\S+ first_token_ms=\S+ "
        r"prompt_tokens=18 cached_tokens=0 output_tokens=9 finish=stop total_ms=\S+$",
        first,
    )
    assert f"id={made.headers['X-Request-Id']} method=GET route=- status=404" in second
    assert not re.search("secret|hunter2", server.log)


def test_a_log_that_nobody_reads_stops_no_request(parrot):
    with serving(parrot, *CPU, "--log-level=debug") as server:
        connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
        for _ in range(1500):  # twice what the pipe holds
            connection.request("GET", "/health")
            assert connection.getresponse().read() == b'{"status":"ok"}'


@pytest.mark.parametrize("flags", [(), ("--allowed-origins", '["https://a.example"]')])
def test_only_the_listed_origins_are_allowed(parrot, flags):
    with serving(parrot, *CPU, "--log-level=warning", *flags, key="k") as server:
        for origin, is_listed in (("https://a.example", bool(flags)), ("https://b.example", False)):
            asking = {
                "Origin": origin,
                "Access-Control-Request-Headers": "authorization",
                "Authorization": "",
            }
            preflight = server.send("/v1/models", method="OPTIONS", headers=asking).getresponse()
            answer = server.send("/v1/models", headers={"Origin": origin}).getresponse()
            for response in (preflight, answer):
                assert response.headers["Access-Control-Allow-Origin"] == (origin if is_listed else None)
            assert preflight.headers["Access-Control-Allow-Headers"] == (
                "authorization" if is_listed else None
            )
    assert server.log == ""


def test_vllms_names_for_flags_work(parrot):
    with serving(
        parrot, "--device=cpu", "--served-model-name=v", "--max_model_len=99", "--max-num-seqs=2"
    ) as server:
        assert [(each.id, each.max_model_len) for each in server.client.models.list()] == [("v", 99)]


def test_a_body_may_start_with_a_byte_order_mark(parrot):
    with serving(parrot, *CPU) as server:
        assert server.ask("/tokenize", '{"prompt": "a"}'.encode("utf-8-sig"))[1]["count"] == 2


def test_a_long_body_counts_from_its_arrival_and_a_silent_client_does_not(parrot):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: 1000000\r\n\r\n"
    with serving(parrot, *CPU, "--max-queue=0") as server:
        with connect(server) as uploading:
            uploading.sendall(head)
            assert server.ask("/v1/chat/completions", CHAT)[0] == 200
            uploading.sendall(b" " * 100_000)
            until(lambda: server.ask("/v1/chat/completions", CHAT)[0] == 429)
        until(lambda: server.ask("/v1/chat/completions", CHAT)[0] == 200)


@pytest.mark.parametrize("hard", [256, 1024], ids=["at the hard limit", "below it"])
def test_idle_connections_past_the_limit_of_files_stop_nobody(parrot, hard):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))

    with serving(parrot, *CPU, "--log-level=warning", preexec_fn=lower) as server, ExitStack() as idle:
        for _ in range(400):
            idle.enter_context(connect(server))
        assert server.ask("/health")[0] == 200
        assert server.chat().choices[0].message.content == "Hi 🦙!"
    assert server.log.count("ulimit -n") == len(server.log.splitlines()) == (hard == 256)


def test_a_connection_that_sends_no_request_expires(parrot):
    with serving(parrot, *CPU) as server, connect(server) as silent:
        silent.sendall(b"GET /hea")
        assert silent.recv(1) == b""
