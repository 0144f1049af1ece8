"""The choices of one request, while the engine works on them."""

import time
from collections.abc import AsyncIterator

from headrace import _core
from headrace._options import MAX_UINT64
from headrace._server.choice import Choice, Piece
from headrace._server.engine import Engine, Inbox
from headrace._server.errors import ApiError, Json
from headrace._server.guide import Guide
from headrace._server.metrics import Metrics
from headrace._server.order import Order


class Completion:
    def __init__(self, engine: Engine, metrics: Metrics, order: Order, choices: list[Choice]) -> None:
        self._engine = engine
        self._metrics = metrics
        self._order = order
        self._choices = choices
        self._inbox = Inbox()
        self._open: dict[int, Choice] = {}  # by the engine's numbers, as are the next two
        self._guides: dict[int, Guide] = {}
        self._latest: dict[int, float] = {}

    async def start(self, adapter: _core.Adapter | None, guide: Guide | None, arrival: float) -> None:
        """However it ends, call cancel() later."""
        mask = await guide.mask_after(None) if guide else b""
        self._engine.require_room(len(self._choices))
        options, seed = self._order.options, self._order.options.seed
        for choice in self._choices:
            if seed is not None:
                options.seed = (seed + choice.index % self._order.n) & MAX_UINT64
            number = self._engine.submit(self._inbox, choice.prompt, options, self._order.shaping, adapter)
            self._open[number] = choice
            self._latest[number] = arrival
            if guide:
                self._guides[number] = guide.copy()
                self._engine.allow(number, mask)

    def cancel(self) -> None:
        for number in self._open:
            self._engine.cancel(number)

    async def pieces(self) -> AsyncIterator[Piece]:
        while self._open:
            event = await self._inbox.get()
            if (choice := self._open.get(event.id)) is None:
                continue  # it was on its way when a stop string ended the choice
            if event.error:
                raise ApiError(500, event.error)
            guide = self._guides.get(event.id)
            if guide and event.stopped:
                guide.require_complete()
            piece = choice.push(event)
            self._measure(event, choice)
            if piece.finish:
                self._engine.cancel(event.id)
                del self._open[event.id]
            elif guide:
                # The next step runs meanwhile, since only its draw needs the mask.
                self._engine.allow(event.id, await guide.mask_after(event.token))
            yield piece

    def usage(self) -> Json:
        firsts = self._choices[:: self._order.n]
        prompt, drawn = sum(len(c.prompt) for c in firsts), sum(c.drawn for c in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": drawn,
            "total_tokens": prompt + drawn,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached for c in firsts)},
        }

    def _measure(self, event: _core.Event, choice: Choice) -> None:
        now, metrics = time.monotonic(), self._metrics
        (metrics.first_token if choice.drawn == 1 else metrics.next_token).observe(
            now - self._latest[event.id]
        )
        self._latest[event.id] = now
        metrics.output_tokens.inc()
        if choice.drawn == 1:
            metrics.prompt_tokens.inc(len(choice.prompt))
            metrics.cached_tokens.inc(choice.cached)
