"""The engine, for asyncio. Its thread never takes the interpreter lock."""

import asyncio

from headrace import _core
from headrace._server.errors import ApiError

Inbox = asyncio.Queue[_core.Event]

_STUCK_SECONDS = 120  # far above any step, or any compile


class Engine:
    def __init__(self, service: _core.Service, most_requests: int) -> None:
        self.info = service.info
        self.end_tokens = service.end_tokens
        self.status = service.status
        self.allow = service.allow
        self.failed = asyncio.Event()
        self._service = service
        self._most_requests = most_requests
        self._inboxes: dict[int, Inbox] = {}

    def attach(self) -> None:
        """To the loop that runs."""
        asyncio.get_running_loop().add_reader(self._service.fileno(), self._deliver)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._service.fileno())
        self._service.close()

    def require_room(self, requests: int) -> None:
        if requests > self._most_requests:
            raise ApiError(
                400, f"{requests} choices are more than the {self._most_requests} that the server holds"
            )
        if len(self._inboxes) + requests > self._most_requests:
            raise ApiError(429, "the queue is full; try again later", code="rate_limit_exceeded")

    def submit(
        self,
        inbox: Inbox,
        prompt: list[int],
        options: _core.GenerateOptions,
        shaping: _core.Shaping,
        adapter: _core.Adapter | None,
    ) -> int:
        number = self._service.submit(prompt, options, shaping, adapter)
        self._inboxes[number] = inbox
        return number

    def cancel(self, number: int) -> None:
        if self._inboxes.pop(number, None) is not None:
            self._service.cancel(number)

    def illness(self) -> str | None:
        """Health is a matter of steps that close, not of a socket that answers."""
        status = self.status()
        if status.seconds_stuck > _STUCK_SECONDS:
            return f"no step has closed for {status.seconds_stuck:.0f} seconds"
        return status.failure or None

    def _deliver(self) -> None:
        for event in self._service.take():
            if event.error and self.status().failure:
                self.failed.set()
            if (inbox := self._inboxes.get(event.id)) is not None:
                inbox.put_nowait(event)
                if event.is_last:
                    del self._inboxes[event.id]
