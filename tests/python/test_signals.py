"""Ctrl-C, SIGTERM and closed pipes."""

import signal
import subprocess
import sys

import pytest

from command import PATIENCE, finish, headrace, start


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_ends_the_run_and_the_next_one_works(endless, tmp_path, device, number):
    logits = tmp_path / "logits.npy"
    process = start("run", endless, "-p", "x", "--save-logits", logits, "--device", device)
    assert process.stdout.read(4) == b"abab"
    process.send_signal(number)
    result = finish(process)
    assert result.returncode == 128 + number
    assert "headrace: interrupted" in result.stderr
    assert list(tmp_path.iterdir()) == [endless]
    assert headrace("run", endless, "-p", "x", "-n", 3, "--device", device).stdout == "aba\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("module", ["headrace._core", "aiohttp", "tokenizers"])
def test_a_signal_ends_the_command_while_it_imports_or_loads(model, number, module):
    script = f"""
import signal, sys
def hook(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        try:
            signal.raise_signal({number:d})
        except BaseException:
            pass  # as in a finaliser, or an import that is allowed to fail
sys.addaudithook(hook)
from headrace._cli.main import main
sys.exit(main(["serve", {str(model)!r}, "--port=0"]))
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=PATIENCE, check=False
    )
    assert (result.returncode, result.stderr) == (128 + number, b"\nheadrace: interrupted\n")


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(endless, device):
    process = start("chat", endless, "--device", device)
    for _ in range(2):
        process.stdin.write(b"x\n")
        process.stdin.flush()
        assert process.stdout.read(4) == b"abab"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline().strip(b"ab") == b"\n"
    result = finish(process)
    assert result.returncode == 0
    assert result.stderr.count("interrupted") == 2


def test_a_closed_pipe_is_quiet(endless, device):
    process = start("run", endless, "-p", "x", "--device", device)
    assert process.stdout.read(2) == b"ab"
    process.stdout.close()
    process.stdout = None
    result = finish(process)
    assert result.returncode == 128 + signal.SIGPIPE
    assert all(line.startswith("device: ") for line in result.stderr.splitlines())


def test_a_full_disk_is_reported(parrot):
    with open("/dev/full", "wb") as full:
        result = finish(start("run", parrot, "-p", "x", stdout=full))
    assert result.returncode == 1
    assert result.stderr.endswith("No space left on device\n")
