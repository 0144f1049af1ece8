"""Progress bars, for a person who waits at a terminal. A log gets none."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NoReturn

from headrace import _core

if TYPE_CHECKING:
    from tqdm import tqdm


def bar(description: str, total: int | None, **options: Any) -> tqdm[NoReturn] | None:
    if not (sys.stderr and sys.stderr.isatty()):
        return None
    from tqdm import tqdm  # slow to import

    return tqdm(desc=description, total=total, leave=False, dynamic_ncols=True, miniters=0, **options)


class Stages:
    """Shows what the engine says of its loading and compiling, until the block ends."""

    def __init__(self, progress: _core.Progress) -> None:
        self._progress = progress
        self._stage = ""
        self._bar: tqdm[NoReturn] | None = None

    def update(self) -> None:
        if report := self._progress.take():
            stage, done, total = report
            if stage != self._stage or done == total > 0:
                self.close()
            if not self._stage and not done == total > 0:
                units: dict[str, Any] = {"unit": "B", "unit_scale": True} if total else {"unit": " programs"}
                self._stage, self._bar = stage, bar(stage, total or None, **units)
            if self._bar is not None:
                self._bar.n = done
        if self._bar is not None:
            self._bar.update(0)  # so that its clock runs

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._stage, self._bar = "", None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self.close()
