"""Downloads, from a stand-in for the hub on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from checkpoints import edit_json, random_tensors, write_shards
from command import headrace, refusal, run_json


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        repo, _, rest = self.path.removeprefix("/").partition("/resolve/")
        path = hub.folder / rest.partition("/")[2]
        if hub.down:
            self.answer(503, {})
        elif repo == "owner/gated":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif repo != "owner/model":
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif not path.is_file():
            self.answer(404, {} if hub.mirror else {"X-Error-Code": "EntryNotFound"})
        else:
            content = path.read_bytes()
            self.answer(200, {"ETag": hashlib.sha256(content).hexdigest(), "Content-Length": len(content)})
            if self.command == "GET":
                hub.fetched.add(path.name)
                self.wfile.write(content)

    def do_GET(self):
        self.do_HEAD()

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in ({"X-Repo-Commit": "c" * 40, "Content-Length": 0} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(model, tmp_path):
    """Serves `model` as owner/model."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.fetched = model, set()
        server.down = server.mirror = False
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_files_that_the_index_names_are_fetched(hub, model):
    write_shards(model, random_tensors())
    (model / "model.safetensors").rename(model / "consolidated.safetensors")
    (model / "pytorch_model.bin").write_text("x")
    assert run_json("owner/model", "-p", "x", "-n", 5, env=hub.env) == run_json(model, "-p", "x", "-n", 5)
    assert hub.fetched == {path.name for path in model.iterdir()} - {
        "consolidated.safetensors",
        "pytorch_model.bin",
    }


def test_a_mirror_s_bare_404_means_an_absent_file(hub):
    hub.mirror = True
    assert "note:" not in headrace("run", "owner/model", "-p", "x", "-n", 1, env=hub.env).stderr


def test_the_cache_serves_when_the_hub_cannot(hub):
    command = ("owner/model", "-p", "x", "-n", 5)
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    assert "not in the cache" in refusal("run", *command, env=offline)
    expected = run_json(*command, env=hub.env)
    hub.down = True
    assert run_json(*command, env=hub.env) == run_json(*command, env=offline) == expected


def test_compiling_and_random_weights_fetch_the_config_alone(hub, tmp_path):
    headrace("compile", "owner/model", "--target", "cpu", "-o", tmp_path / "step", env=hub.env)
    headrace("run", "owner/model", "--random-weights", "--ids", "1", "-n", 1, env=hub.env)
    headrace("bench", "decode", "owner/model", "--random-weights", env=hub.env)
    assert hub.fetched == {"config.json"}
    headrace("run", "owner/model", "--random-weights", "-p", "x", "-n", 1, env=hub.env)
    assert hub.fetched == {"config.json", "tokenizer.json", "tokenizer_config.json"}


def test_a_model_that_we_cannot_run_is_refused_before_its_weights(hub, model):
    edit_json(model / "config.json", quantization_config={"quant_method": "fp8"})
    assert "quantization_config" in refusal("run", "owner/model", "-p", "x", env=hub.env)
    assert hub.fetched == {"config.json"}


def test_a_missing_shard_is_named(hub, model):
    write_shards(model, random_tensors())
    (model / "model-00002-of-00002.safetensors").unlink()
    assert "has no model-00002-of-00002.safetensors" in refusal("run", "owner/model", "-p", "x", env=hub.env)


def test_an_index_cannot_name_a_file_elsewhere(hub, model):
    write_shards(model, random_tensors())
    edit_json(model / "model.safetensors.index.json", weight_map={"lm_head.weight": "../x.safetensors"})
    assert "weight_map" in refusal("run", "owner/model", "-p", "x", env=hub.env)


def test_a_gated_or_unknown_model_gets_a_hint(hub):
    assert "is gated" in (message := refusal("run", "owner/gated", "-p", "x", env=hub.env))
    assert "HF_TOKEN" in message
    assert "no such model" in refusal("run", "owner/typo", "-p", "x", env=hub.env)


@pytest.mark.parametrize(
    "name", ["./modle", "../modle", "/absent/modle", "a/b/c", "model/typo", "~/absent/x"]
)
def test_a_mistyped_path_is_no_hub_problem(hub, tmp_path, name):
    assert refusal("run", name, "-p", "x", env=hub.env, cwd=tmp_path).endswith(f"{name}: no such folder")


def test_a_file_is_not_a_model(model):
    assert "give the folder" in refusal("run", model / "model.safetensors", "-p", "x")
