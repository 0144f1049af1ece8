"""Waiting for the engine's threads in a way that Ctrl-C can end."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from headrace._core import Job

_Result = TypeVar("_Result")


def add_report(cause: BaseException, report: str) -> None:
    """The report says what the device was waiting for when `cause` cut it short."""
    notes = getattr(cause, "__notes__", [])
    if report and report not in notes:
        cause.__dict__["__notes__"] = [*notes, report]  # add_note(), which Python 3.10 lacks


def finish(job: Job[_Result], meanwhile: Callable[[], None] = lambda: None) -> _Result:
    try:
        while not job.poll():
            meanwhile()
    except BaseException as cause:
        add_report(cause, job.cancel())
        raise
    return job.result()
