"""A mock of the hub's download API on loopback, which serves local directories as repositories."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(
    r"(?:/api/models)?/(?P<name>[^/]+/[^/]+)/(?P<action>revision|tree|resolve)"
    r"/(?P<revision>[^/]+)/?(?P<file>.*)"
)


@dataclass
class Failure:
    """Answers the next `count` requests whose path contains `fragment` with `status`.

    A `status` of 200 sends half of the body and then closes the connection.
    """

    fragment: str
    status: int
    count: int = 1000
    headers: dict[str, str] = field(default_factory=dict)


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits: dict[str, dict[str, bytes]] = {}
        self.heads: dict[str, str] = {}
        self.failures: list[Failure] = []
        self.requests: list[str] = []

    def publish(self, name, directory) -> str:
        """Commit the directory's files to the repository `name`, and return the commit hash."""
        paths = sorted(filter(Path.is_file, Path(directory).rglob("*")))
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        commit = self.heads[name] = _compute_hash(f"{name}{len(self.commits)}".encode())
        self.commits[commit] = files
        return commit

    def list_requested_files(self) -> set[str]:
        return {route["file"] for route in map(_ROUTE.fullmatch, self.requests) if route} - {""}


@contextmanager
def serve_mock_hub() -> Iterator[MockHub]:
    with MockHub() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        status, headers, body = self._route_request(path)
        length = len(body)
        for failure in self.server.failures:
            if failure.count and failure.fragment in path:
                failure.count -= 1
                status, headers = failure.status, failure.headers or headers
                body = body[: length // 2] if status == 200 else b""
                length *= status == 200
                break
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _route_request(self, path):
        route = _ROUTE.fullmatch(path)
        if not route or route["name"] not in self.server.heads:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        is_main = route["revision"] == "main"
        commit = self.server.heads[route["name"]] if is_main else route["revision"]
        if (files := self.server.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route["action"] == "revision":
            return 200, {}, json.dumps({"id": route["name"], "sha": commit}).encode()
        if route["action"] == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(body), "oid": _compute_hash(body)}
                for name, body in files.items()
                if name.startswith(route["file"])
            ]
            return 200, {}, json.dumps(entries).encode()
        if (body := files.get(route["file"])) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_compute_hash(body)}"'}, body


def _compute_hash(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()
