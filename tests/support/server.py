"""A loopback server that is a conda channel, a PyPI mirror and PyTorch's index, and can misbehave."""

import base64
import hashlib
import json
import re
import ssl
import subprocess
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit


@dataclass
class Fault:
    """For requests whose path holds `part`: a status code, "cut" or "hang"."""

    part: str
    kind: int | str
    times: int = 10**6
    hit: threading.Event = field(default_factory=threading.Event)


def certificates(folder):
    """Writes ca.pem, and returns a certificate for 127.0.0.1 that it signed, with its key."""

    def openssl(name, *options):
        new = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", f"/CN={name}"]
        command = ["openssl", "req", "-x509", *new, "-keyout", f"{name}.key", "-out", f"{name}.pem", *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    openssl("ca", "-addext", "keyUsage=keyCertSign")
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    openssl("leaf", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
    return folder / "leaf.pem", folder / "leaf.key"


class Server:
    def __init__(self, certificate=None):
        self.files = {}  # file name -> bytes
        self.projects = {}  # PyPI: name -> {file name: upload time}
        self.torch_pages = {}  # PyTorch's index: (build, name) -> [file name]
        self.torch_page = "/whl/{build}/{name}"  # a mirror may be laid out otherwise
        self.torch_files = ""  # the real index has its files on a second host
        self.torch_hashes = True  # it gives none for some wheels
        self.ranges = False  # whether a part of a file can be asked for
        self.records = {}  # conda: file name -> repodata record
        self.faults = []
        self.requests = []
        self.downloads = []  # the names of the files that were sent whole
        self.login = None  # "user:password"
        self.token = None  # must then be in every path, as /t/TOKEN/
        self.upload_dates = True
        self.closing = threading.Event()
        self._http = _Listener(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self._http.socket = context.wrap_socket(self._http.socket, server_side=True)
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        if not self.closing.is_set():
            self.closing.set()
            self._http.shutdown()
            self._http.server_close()

    def add(self, built, uploaded="2024-01-01T00:00:00Z"):
        filename, self.files[filename] = built
        self.projects.setdefault(filename.split("-")[0].replace("_", "-"), {})[filename] = uploaded

    def add_to_torch_index(self, build, built):
        filename, self.files[filename] = built
        self.torch_pages.setdefault((build, filename.split("-")[0]), []).append(filename)

    def add_conda(self, built):
        filename, self.files[filename], self.records[filename] = built

    def fail(self, part, kind, times=10**6):
        self.faults.append(Fault(part, kind, times))
        return self.faults[-1]

    def _sha256(self, filename):
        return hashlib.sha256(self.files[filename]).hexdigest()

    def _torch_links(self, path):
        root = self.torch_files + (f"/t/{self.token}" if self.token else "")
        for (build, name), filenames in self.torch_pages.items():
            for filename in filenames if path == self.torch_page.format(build=build, name=name) else ():
                fragment = f"#sha256={self._sha256(filename)}" if self.torch_hashes else ""
                yield f'<a href="{root}/whl/{build}/{quote(filename)}{fragment}">{filename}</a>'

    def answer(self, path):
        """The content type and body, or None."""
        if links := list(self._torch_links(path.rstrip("/"))):
            return "text/html", f"<html><body>{''.join(links)}</body></html>".encode()
        match path.strip("/").split("/"):
            case ["conda-forge", subdir, "repodata.json"]:
                packages = self.records if subdir == "linux-64" else {}
                return "application/json", json.dumps(
                    {"info": {"subdir": subdir}, "packages": packages}
                ).encode()
            case ["simple", name] if name in self.projects:
                files = [
                    {
                        "filename": filename,
                        "url": f"../../files/{quote(filename)}",
                        "size": len(self.files[filename]),
                    }
                    | {"hashes": {"sha256": self._sha256(filename)}}
                    | ({"upload-time": uploaded} if self.upload_dates else {})
                    for filename, uploaded in self.projects[name].items()
                ]
                page = {"meta": {"api-version": "1.1"}, "name": name, "files": files}
                return "application/vnd.pypi.simple.v1+json", json.dumps(page).encode()
            case [*_, filename] if filename in self.files:
                return "application/octet-stream", self.files[filename]
        return None


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass  # clients are killed on purpose


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        owner, raw = self.server.owner, urlsplit(self.path).path
        owner.requests.append(self.path)
        # As on the real index, a bare + in a path is a space.
        path = unquote(raw.replace("+", " "))
        expected = owner.login and "Basic " + base64.b64encode(owner.login.encode()).decode()
        if expected and self.headers.get("Authorization") != expected:
            return self.send_error(401)
        if owner.token:
            if not path.startswith(f"/t/{owner.token}/"):
                return self.send_error(403)
            path = path.removeprefix(f"/t/{owner.token}")
        found = owner.answer(path)
        fault = next((f for f in owner.faults if f.part in path and f.times > 0), None)
        if fault and self.command == "GET":
            fault.times -= 1
        if fault and isinstance(fault.kind, int):
            fault.hit.set()
            return self.send_error(fault.kind)
        if not found:
            return self.send_error(404)
        kind, body = found
        part = owner.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if part else 200)
        if owner.ranges:
            self.send_header("Accept-Ranges", "bytes")
        if part:
            self.send_header("Content-Range", f"bytes {part[1]}-{part[2]}/{len(body)}")
            body = body[int(part[1]) : int(part[2]) + 1]
        elif self.command == "GET":
            owner.downloads.append(path.rpartition("/")[2])
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        immutable = kind == "application/octet-stream"
        self.send_header("Cache-Control", "max-age=31536000, immutable" if immutable else "no-cache")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault else body)
            if fault:
                fault.hit.set()
                if fault.kind == "hang":
                    owner.closing.wait(600)
        return None

    do_HEAD = do_GET
