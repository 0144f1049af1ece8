"""Choices that go to the engine together."""

from collections.abc import Iterable
from dataclasses import dataclass

from headrace import _core
from headrace._core import DeviceError
from headrace._generation.choice import Choice, Piece


@dataclass
class Prepared:
    """The choices for one prompt, which the engine has checked."""

    choices: list[Choice]
    answers: _core.Answers
    first_mask: bytes | None


class Run:
    """Its owner passes on the mailbox's events, and after each piece of a guided choice, the next mask."""

    def __init__(self, service: _core.Service, prepared: Iterable[Prepared], mailbox: _core.Mailbox) -> None:
        prepared = list(prepared)
        self.choices = [choice for each in prepared for choice in each.choices]
        self.open = {choice.number: choice for choice in self.choices}
        self.allow = service.allow
        self._service = service
        service.submit([each.answers for each in prepared], mailbox)
        for each in prepared:
            if each.first_mask is not None:
                for choice in each.choices:
                    service.allow(choice.number, each.first_mask)

    def push(self, event: _core.Event) -> Piece | None:
        if (choice := self.open.get(event.id)) is None:
            return None  # it was on its way when a stop string ended the choice
        if event.error:
            raise DeviceError(event.error)
        piece = choice.push(event)
        if piece.finish:
            del self.open[choice.number]
            if not event.is_last:
                self._service.cancel(choice.number)
        return piece

    def cancel(self) -> None:
        while self.open:
            self._service.cancel(self.open.popitem()[0])

    def interrupt(self) -> str:
        """Cancels, and waits for the device to leave its step. Returns the report of what it waited for."""
        numbers, self.open = list(self.open), {}
        return self._service.interrupt(numbers) if numbers else ""
