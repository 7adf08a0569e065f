"""A loopback front for the real registry. It adds what other registries have, and can break down."""

import base64
import contextlib
import http.client
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.image.support import PASSWORD

ACCEPT = {"Accept": "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json"}


class Front:
    def __init__(self, behind):
        self.behind = behind
        self.requests = []  # (method, path)
        self.writes_left = None  # once this many PUTs and PATCHes have passed, each further one is cut
        self.tokens = False  # a bearer token for each scope
        self.referrers = None  # a dict turns the referrers API on
        self.media_types = None  # GitLab: the only ones that a manifest may name
        self.made_by_push = (
            None  # Quay: a set. A repository outside it is denied, until a push token makes it.
        )
        self.missing = 404  # Artifactory answers 403 for a tag that is not there
        self.immutable = False  # a tag is written once
        self.pauses = []  # seconds for which each of the next uploads is not read
        self.location = ""  # put before an upload's address
        self.swap = {}  # path -> another body
        self.closing = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.front, self._http.handle_error = self, lambda *_: None
        self.host = f"127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def manifest_reads(self):
        """What Docker Hub counts."""
        return sum(method == "GET" and "/manifests/" in path for method, path in self.requests)

    def close(self):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        if self.rfile.peek(1)[:1] == b"\x16":  # a TLS greeting, which a real server answers so
            return self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        return super().handle()

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def token(self, body):
        asked = parse_qs(body.decode() or urlsplit(self.path).query)
        login = "Basic " + base64.b64encode(f"ada:{PASSWORD}".encode()).decode()
        if self.headers.get("Authorization") != login and asked.get("refresh_token") != [PASSWORD]:
            return self.reply(401, b"{}")
        _, name, actions = asked["scope"][0].split(":")
        if (made := self.server.front.made_by_push) is not None:
            made.update([name] * ("push" in actions))
            actions *= name in made
        return self.reply(200, json.dumps({"access_token": actions or "nothing"}).encode())

    def refuse(self, status, code, detail=None):
        error = {"code": code, "message": code.lower().replace("_", " "), "detail": detail}
        self.reply(status, json.dumps({"errors": [error]}).encode(), {"Content-Type": "application/json"})

    def ask(self, method, body=b""):
        behind = http.client.HTTPConnection(self.server.front.behind)
        headers = {name: ", ".join(self.headers.get_all(name)) for name in self.headers}
        behind.request(method, self.path, body, headers | {"Content-Length": len(body)} | ACCEPT)
        with contextlib.closing(behind):
            answer = behind.getresponse()
            return answer, answer.read()

    def handle_any(self):
        front, writing = self.server.front, self.command in ("PUT", "PATCH")
        self.path = re.sub(r"^http://[^/]+", "", self.path)  # it is a proxy too
        front.requests.append((self.command, self.path))
        if writing and front.writes_left is not None:
            front.writes_left -= 1
            if front.writes_left < 0:
                return None
        if writing and "/uploads/" in self.path and front.pauses and front.closing.wait(front.pauses.pop(0)):
            return None
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/token"):
            return self.token(body)
        scope = "pull" if self.command in ("GET", "HEAD") else "pull,push"
        if front.tokens and not self.headers.get("Authorization", "").startswith(f"Bearer {scope}"):
            name = re.match(r"/v2/(.*?)(/(blobs|manifests|tags|referrers)/|$)", self.path)[1]
            challenge = (
                f'Bearer realm="http://{front.host}/token",service="tests",scope="repository:{name}:{scope}"'
            )
            return self.reply(401, headers={"WWW-Authenticate": challenge})
        if front.referrers is not None and "/referrers/" in self.path:
            listed = list(front.referrers.get(urlsplit(self.path).path.rpartition("/")[2], {}).values())
            index = json.dumps({"schemaVersion": 2, "manifests": listed}).encode()
            return self.reply(200, index, {"Content-Type": "application/vnd.oci.image.index.v1+json"})
        if self.path in front.swap:
            return self.reply(200, front.swap[self.path])
        by_tag = re.search("/manifests/[^:]+$", self.path)
        if writing and "/manifests/" in self.path:
            named = re.findall(r'"(?:mediaType|artifactType)": ?"([^"]+)', body.decode())
            if front.media_types and (unknown := set(named) - front.media_types):
                return self.refuse(400, "MANIFEST_INVALID", f"unknown media type: {min(unknown)}")
            if front.immutable and by_tag and self.ask("HEAD")[0].status == 200:
                return self.refuse(400, "TAG_INVALID", "the repository is immutable")
        answer, content = self.ask(self.command, body)
        if by_tag and answer.status == 404 != front.missing:
            return self.refuse(front.missing, "DENIED")
        headers = {name: value for name, value in answer.getheaders() if name != "Transfer-Encoding"}
        if "Location" in headers:
            headers["Location"] = front.location + headers["Location"]
        if front.referrers is not None and "/manifests/" in self.path and b'"subject"' in body:
            manifest, digest = json.loads(body), headers["Docker-Content-Digest"]
            entry = {key: manifest[key] for key in ("mediaType", "artifactType")}
            headers["OCI-Subject"] = manifest["subject"]["digest"]
            front.referrers.setdefault(headers["OCI-Subject"], {})[digest] = entry | {
                "digest": digest,
                "size": len(body),
            }
        return self.reply(answer.status, content, headers)

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = handle_any
