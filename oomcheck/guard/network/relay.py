"""The HTTP server that stands for the model hub inside the guard. It only reads, and remembers its answers."""

import contextlib
import http.client
import os
import shutil
import socket
import tempfile
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from oomcheck.guard.network import hub

_PASSED_ON = ("Authorization", "Range", "User-Agent", "Accept", "Content-Type")
_LASTING = (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT, HTTPStatus.NOT_FOUND)
_CHUNK = 1 << 16
_LONGEST_QUESTION = 1 << 24


class _Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    body_file: str


class Relay:
    """Answers for the hub at `endpoint`, and keeps the bodies in `folder`."""

    def __init__(self, endpoint: str, folder: str) -> None:
        self.endpoint, self.folder = endpoint, folder
        self.answers: dict[tuple[str | bytes | None, ...], _Answer] = {}

    def serve(self, connection: socket.socket) -> None:
        """Answers one request, and closes the connection."""
        with connection, contextlib.suppress(OSError, http.client.HTTPException):
            _Handler(connection, ("", 0), self)  # type: ignore[arg-type]


class _Handler(BaseHTTPRequestHandler):
    server: Any

    def do_GET(self, data: bytes | None = None) -> None:
        """Answers from what is remembered, or else from the hub. `data` is the body of a POST that only reads."""
        relay: Relay = self.server
        if not self.path.startswith("/"):  # Joined to the endpoint, anything else could name another host.
            self._refuse(HTTPStatus.FORBIDDEN, "oomcheck passes on only requests for the model hub.")
            return
        key = (self.command, self.path, self.headers["Range"], self.headers["Authorization"], data)
        if answer := relay.answers.get(key):
            self._begin(answer.status, answer.headers)
            with open(answer.body_file, "rb") as kept:
                shutil.copyfileobj(kept, self.wfile)
            return
        asked = {name: self.headers[name] for name in _PASSED_ON if name in self.headers}
        try:
            status, headers, body = hub.fetch(relay.endpoint, self.command, self.path, asked, data)
        except hub.WeightsRefusedError:
            self._refuse(HTTPStatus.FORBIDDEN, "oomcheck does not download weights.")
            return
        except (OSError, ValueError, http.client.HTTPException) as error:
            self._refuse(HTTPStatus.BAD_GATEWAY, f"oomcheck could not reach the model hub: {error!a}")
            return
        descriptor, body_file = tempfile.mkstemp(dir=relay.folder)
        with body, open(descriptor, "wb", buffering=0) as kept:
            # Each chunk is sent one turn late, so that the answer is remembered before the client can ask again.
            chunk = body.read(_CHUNK)
            begun = False
            while True:
                kept.write(chunk)
                following = body.read(_CHUNK)
                if not following and not body.length and status in _LASTING:
                    relay.answers[key] = _Answer(status, headers, body_file)
                if not begun:
                    self._begin(status, headers)
                    begun = True
                self.wfile.write(chunk)
                if not (chunk := following):
                    break
        if key not in relay.answers:
            os.unlink(body_file)

    def do_POST(self) -> None:
        """Passes on a POST that only reads, and refuses every other request that sends something."""
        length = self.headers.get("Content-Length", "")
        left = int(length) if length.isdecimal() else 0
        if self.command == "POST" and hub.only_reads(self.path) and left <= _LONGEST_QUESTION:
            self.do_GET(self.rfile.read(left))
            return
        # Closing with a body unread would reset the connection, and the client would never see the reason.
        while left and (chunk := self.rfile.read(min(left, _CHUNK))):
            left -= len(chunk)
        self._refuse(HTTPStatus.FORBIDDEN, "oomcheck sends nothing to the model hub.")

    do_HEAD = do_GET
    do_PUT = do_PATCH = do_DELETE = do_POST

    def _begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            # The link to a listing's next page must lead through the relay too.
            self.send_header(
                name, value.replace(self.server.endpoint, f"http://{self.headers['Host']}") if name == "Link" else value
            )
        self.end_headers()

    def _refuse(self, status: int, reason: str) -> None:
        self._begin(status, {"X-Error-Message": reason, "Content-Length": "0"})

    def log_message(self, format: str, *arguments: Any) -> None:
        """Logs nothing, since no one reads this process's output."""
