"""An answer, while it is being generated and once it is complete."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from headrace import _core, _job

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from headrace._tokenizer import Detokenizer


@dataclass(frozen=True, kw_only=True)
class Generation:
    prompt_ids: list[int]
    output_ids: list[int]  # with the end token, if one was drawn
    text: str  # without special tokens; empty if the model has no tokenizer
    finish_reason: Literal["stop", "length", "cancelled"]
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, found in the KV cache
    logits: NDArray[np.float32] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.text


def finished(done: _core.Generation, prompt_ids: list[int], text: str, logits: bool) -> Generation:
    tokens = done.tokens
    return Generation(
        prompt_ids=prompt_ids,
        output_ids=tokens,
        text=text,
        finish_reason="stop" if done.stopped else "length",
        cached_tokens=done.cached_tokens,
        logits=done.logits.reshape(len(tokens), -1 if tokens else 0) if logits else None,
    )


class Stream:
    """Yields the text of each token, which may be empty. Closing or dropping it cancels the rest."""

    def __init__(
        self,
        job: _core.Job[_core.Generation],
        prompt_ids: list[int],
        detokenizer: Detokenizer | None,
        logits: bool,
    ) -> None:
        self.output_ids: list[int] = []  # the tokens whose text has been yielded
        self._job = job
        self._prompt_ids = prompt_ids
        self._detokenizer = detokenizer
        self._logits = logits
        self._pieces: list[str] = []
        self._waiting: deque[int] = deque()
        self._ended = False
        self._trace = ""
        self._result: Generation | None = None
        # This also runs at exit, so that no launch outlives the interpreter.
        weakref.finalize(self, job.cancel)

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        if self._result is not None:
            raise StopIteration
        self._wait()
        if self._waiting:
            self.output_ids.append(self._waiting.popleft())
            piece = self._detokenizer.push(self.output_ids[-1:]) if self._detokenizer else ""
        elif not (piece := self._detokenizer.finish() if self._detokenizer else ""):
            self._result = self._collect()
            raise StopIteration
        self._pieces.append(piece)
        return piece

    def result(self) -> Generation:
        """Waits for the rest of the answer, unless the stream was closed, and returns all of it."""
        with self:
            while self._result is None:
                next(self, None)
            return self._result

    def close(self) -> None:
        self._close(None)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, kind: object, cause: BaseException | None, traceback: object) -> None:
        self._close(cause)

    def _wait(self) -> None:
        try:
            while not (self._waiting or self._ended):
                tokens, self._ended = self._job.poll()
                self._waiting.extend(tokens)
        except BaseException as cause:
            self._close(cause)
            raise

    def _close(self, cause: BaseException | None) -> None:
        if self._result is None:
            _job.cancel(self._job, cause)
            self._result = Generation(
                prompt_ids=self._prompt_ids,
                output_ids=self.output_ids,
                text="".join(self._pieces),
                finish_reason="cancelled",
            )

    def _collect(self) -> Generation:
        done = self._job.result()
        self._trace = done.trace
        return finished(done, self._prompt_ids, "".join(self._pieces), self._logits)
