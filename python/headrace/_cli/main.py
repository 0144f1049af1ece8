"""The entry to the `headrace` command."""

from collections.abc import Sequence

from headrace._cli import signals


def main(arguments: Sequence[str] | None = None) -> int:
    signals.unwind_on_signals()
    with signals.exit_on_signals():
        from headrace._cli.commands import run_command
    return run_command(arguments)
