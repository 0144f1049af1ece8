"""Running the `headrace` command as a user would."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import contextmanager

PATIENCE = 300  # seconds; only so that a hang fails


def start(*arguments, env=None, **options):
    """Reaches no hub unless `env` says so."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"} | (env or {})
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "headrace", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, **(pipes | options))


@contextmanager
def terminal():
    """Yields the end that a person has, and the end for a command."""
    ends = pty.openpty()
    fcntl.ioctl(ends[0], termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    try:
        yield ends
    finally:
        for end in ends:
            os.close(end)


def finish(process, typed=b""):
    try:
        out, err = process.communicate(typed, timeout=PATIENCE)
    finally:
        process.kill()
    result = subprocess.CompletedProcess(
        process.args, process.returncode, (out or b"").decode(), err.decode()
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def headrace(*arguments, typed=b"", **options):
    result = finish(start(*arguments, **options), typed)
    assert result.returncode == 0, result.stderr
    return result


def run_json(*arguments, **options):
    return json.loads(headrace("run", *arguments, "--json", **options).stdout)


def refusal(*arguments, typed=b"", **options):
    """The one message of a command that must refuse its input."""
    result = finish(start(*arguments, **options), typed)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    [message] = [line for line in result.stderr.splitlines() if not line.startswith("device: ")]
    assert message.startswith("headrace: error: ")
    return message
