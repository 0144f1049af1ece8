"""headrace chat."""

import os
import pty
import re

from checkpoints import ids_of
from command import finish, headrace, start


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
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"one\ntwo\n/clear\nthree\n\x04")
    result = finish(start("chat", parrot, "--max-context", 40, stdin=terminal), None)
    os.close(keyboard)
    os.close(terminal)
    assert (result.returncode, result.stdout) == (0, "Hi 🦙!\nHi 🦙!\n")
    assert "headrace: error" in result.stderr


def test_smollm_remembers_an_earlier_turn(smollm, device):
    typed = b"My name is Ingrid.\nWhat is my name?\n"
    result = headrace("chat", smollm, "-n", 40, "--device", device, typed=typed)
    (first, _), (_, cached) = prompt_sizes(result.stderr)
    assert cached > first  # the answer's tokens were reused as well
    assert "Ingrid" in result.stdout.splitlines()[-1]
