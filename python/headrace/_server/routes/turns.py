"""Gathers the items or blocks of other APIs into a chat's messages."""

from headrace._generation.settings import Json

Content = str | list[Json]


def _parts(content: Content) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Turns:
    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, content: Content) -> None:
        """Neighbours of one role become one message, since many templates take only alternating turns."""
        self._turn("system" if role == "developer" else role)["content"] += _parts(content)

    def think(self, thought: str) -> None:
        turn = self._turn("assistant")
        turn["reasoning_content"] = turn.get("reasoning_content", "") + thought

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str, content: Content) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _turn(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]
