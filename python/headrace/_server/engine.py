"""The engine, for asyncio: its queue and its events. Its thread never takes the interpreter lock."""

import asyncio
from collections import deque

from headrace import _core
from headrace._generation.run import Prepared, Run
from headrace._output import GUIDE_THREADS
from headrace._server.errors import ApiError

_STUCK_SECONDS = 120  # far above any step, or any compile


class Inbox:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.events: deque[_core.Event] = deque()
        self.waiter: asyncio.Future[None] | None = None

    async def wait(self) -> None:
        """Lets other tasks run, even if there are events."""
        if self.events:
            await asyncio.sleep(0)
        else:
            self.waiter = asyncio.get_running_loop().create_future()
            await self.waiter


class Engine:
    def __init__(self, service: _core.Service, places: int) -> None:
        self.status = service.status
        self.failed = asyncio.Event()
        self.places = self.free_places = places
        self._service = service
        self._mailbox = _core.Mailbox()
        self._inboxes: dict[int, Inbox] = {}

    def attach(self) -> None:
        """To the loop that runs."""
        asyncio.get_running_loop().add_reader(self._mailbox.fileno(), self._deliver)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._mailbox.fileno())
        self._service.close()

    def start(self, prepared: list[Prepared]) -> Inbox:
        """However it goes, call end() later."""
        inbox = Inbox(Run(self._service, prepared, self._mailbox))
        self._inboxes |= dict.fromkeys(inbox.run.open, inbox)
        return inbox

    def end(self, run: Run) -> None:
        run.cancel()
        for choice in run.choices:
            del self._inboxes[choice.number]

    def illness(self) -> str | None:
        """Health is a matter of steps that close, not of a socket that answers."""
        status = self.status()
        if status.seconds_stuck > _STUCK_SECONDS:
            return f"no step has closed for {status.seconds_stuck:.0f} seconds"
        return status.failure or None

    def _deliver(self) -> None:
        """Masks start at once, since the device needs them sooner than the clients need their text."""
        masks = []
        for event in self._mailbox.take():
            if event.error and self.status().failure:
                self.failed.set()
            if inbox := self._inboxes.get(event.id):
                inbox.events.append(event)
                if inbox.waiter and not inbox.waiter.done():
                    inbox.waiter.set_result(None)
                if job := inbox.run.mask_job(event):
                    masks.append(job)
        if masks:
            GUIDE_THREADS.start_all(masks)


class Places:
    """What a request holds of the queue: one place from its arrival, and then one for each open choice."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._held = 0

    def require(self, count: int) -> None:
        engine = self._engine
        if count > engine.places:
            raise ApiError(400, f"{count} choices are more than the {engine.places} that the server holds")
        if count - self._held > engine.free_places:
            raise ApiError(429, "the queue is full; try again later", code="rate_limit_exceeded")

    def hold(self, count: int) -> None:
        self.require(count)
        self._engine.free_places -= count - self._held
        self._held = count
