"""Keeps foreign web pages away from llama-cpp-python's server, by the rule that `serve` has."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import Any

from llamahybrid._native.library import lib, text

Message = dict[str, Any]
Channel = Callable[..., Awaitable[Any]]


class RefuseForeignPages:
    """An ASGI middleware. `allowed` lists origins and names, with commas between them."""

    def __init__(self, app: Channel, allowed: str) -> None:
        self._app, self._allowed = app, allowed.encode()

    async def __call__(self, scope: Message, receive: Channel, send: Channel) -> None:
        if scope["type"] != "http" or not (reason := self._refusal(scope)):
            await self._app(scope, receive, send)
            return
        error = {"message": reason, "type": "permission_error", "param": None, "code": None}
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 403, "headers": headers})
        await send({"type": "http.response.body", "body": json.dumps({"error": error}).encode()})

    def _refusal(self, scope: Message) -> str | None:
        headers = {b"host": b"", b"origin": b""} | dict(scope["headers"])
        address = (scope.get("server") or [""])[0].encode()
        found = lib.lh_foreign_header(headers[b"host"], headers[b"origin"], address, self._allowed)
        if not found:
            return None
        value = headers[text(found).lower().encode()].decode(errors="replace")
        return (
            f'the {text(found)} "{value}" is not allowed; if it is yours, name it in --cors_origins'
        )
