"""headrace chat."""

import os
import re
import select

import pytest

from checkpoints import ids_of
from command import PATIENCE, finish, headrace, start, terminal
from reciter import THOUGHT, write_reciter


def prompt_sizes(log):
    return [
        (int(total), int(cached or 0))
        for total, cached in re.findall(r"prompt: (\d+) tokens(?: \((\d+))?", log)
    ]


def test_each_turn_sees_the_ones_before_and_reuses_their_cache(parrot, device):
    result = headrace("chat", parrot, "--system", "s", "--device", device, typed=b"\xef\xbb\xbfone\r\n\ntwo")
    assert result.stdout == "Hi 🦙!\nHi 🦙!\n"
    history = "<s>[system]s<|end|>\n[user]one<|end|>\n"
    assert prompt_sizes(result.stderr) == [
        (len(ids_of(history + ">")), 0),
        (len(ids_of(history + "[assistant]Hi 🦙!<|end|>\n[user]two<|end|>\n>")), len(ids_of(history))),
    ]


def test_clear_forgets_and_exit_leaves(parrot):
    result = headrace("chat", parrot, typed=b"one\n/clear\rtwo\r\n/exit\nthree\n")
    first, second = prompt_sizes(result.stderr)
    assert first[0] == second[0]


def test_a_full_context_ends_a_script(parrot):
    result = finish(start("chat", parrot, "--max-context", 40), b"one\ntwo\n")
    assert (result.returncode, result.stdout) == (2, "Hi 🦙!\n")
    assert "40" in result.stderr.splitlines()[-1]


def test_a_full_context_lets_a_person_go_on(parrot):
    with terminal() as (keyboard, device):
        os.write(keyboard, b"one\ntwo\n/clear\nthree\n\x04")
        result = finish(start("chat", parrot, "--max-context", 40, stdin=device), None)
    assert (result.returncode, result.stdout) == (0, "Hi 🦙!\nHi 🦙!\n")
    assert "headrace: error" in result.stderr


def read_until(screen, wanted):
    seen = b""
    while not re.search(wanted, seen, re.DOTALL):
        assert select.select([screen], [], [], PATIENCE)[0], seen
        seen += os.read(screen, 4096)
    return seen.decode()


@pytest.mark.parametrize(
    "keys",
    [b"\x1b[200~one\r\rtwo\x1b[201~\r", b"one\r\rtwo\r", b"one\r\rwo\x01t\r"],
    ids=["bracketed", "unmarked", "edited"],
)
def test_a_pasted_block_is_one_turn(parrot, keys):
    with terminal() as (screen, device):
        process = start("chat", parrot, stdin=device, stdout=device, env={"TERM": "xterm"})
        read_until(screen, rb"> ")
        os.write(screen, keys)
        read_until(screen, rb"Hi .*> ")
        os.write(screen, b"/help\r")
        read_until(screen, rb"> ")
        os.write(screen, b"\x04")
        log = finish(process, None).stderr
    assert prompt_sizes(log) == [(len(ids_of("<s>[user]one\n\ntwo<|end|>\n>")), 0)]
    assert "/clear" in log


def test_a_thought_is_dimmed_and_is_no_part_of_the_output(tmp_path):
    with terminal() as (screen, device):
        process = start("chat", write_reciter(tmp_path), stderr=device)
        assert process.communicate(b"Hi\n", timeout=PATIENCE)[0] == b"It is sunny.\n"
        dimmed = re.findall("\x1b\\[2m(.*?)\x1b\\[22m", read_until(screen, rb"finish: "), re.DOTALL)
    assert "".join(dimmed) == THOUGHT


def test_smollm_remembers_an_earlier_turn(smollm, device):
    typed = b"My name is Ingrid.\nWhat is my name?\n"
    result = headrace("chat", smollm, "-n", 40, "--device", device, typed=typed)
    (first, _), (_, cached) = prompt_sizes(result.stderr)
    assert cached > first  # the answer's tokens were reused as well
    assert "Ingrid" in result.stdout.splitlines()[-1]
