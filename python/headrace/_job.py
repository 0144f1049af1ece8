"""Waiting for the engine's threads in a way that Ctrl-C can end."""

from __future__ import annotations

from typing import TypeVar

from headrace._core import Job

_Result = TypeVar("_Result")


def cancel(job: Job[_Result], cause: BaseException | None) -> None:
    """Waits for the job to leave the device, and adds the report of what it waited for to `cause`."""
    report = job.cancel()
    notes = getattr(cause, "__notes__", [])
    if cause is not None and report and report not in notes:
        cause.__dict__["__notes__"] = [*notes, report]  # add_note(), which Python 3.10 lacks


def finish(job: Job[_Result]) -> _Result:
    try:
        while not job.poll()[1]:
            pass
    except BaseException as cause:
        cancel(job, cause)
        raise
    return job.result()
