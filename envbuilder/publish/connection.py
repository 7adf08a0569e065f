"""Requests to a registry, with the log-in and the trust that Docker has for it."""

import base64
import contextlib
import ipaddress
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import urljoin, urlsplit

import requests
from docker import auth as docker_auth
from docker.errors import DockerException
from requests.adapters import HTTPAdapter, Retry

from envbuilder.image import engine
from envbuilder.publish.reference import Repository
from envbuilder.sources.site_settings import read_site
from envbuilder.support.errors import BadInput, Unavailable
from envbuilder.support.redact import remember

CERTIFICATES = Path("/etc/docker/certs.d")
_TIMEOUTS = (15, 600)  # a registry hashes a whole layer before it answers


class Broken(Unavailable):
    """The connection failed, so trying again may help."""


@dataclass(frozen=True, repr=False)
class Login:
    user: str | None  # None: the secret is an identity token
    secret: str


def stored_login(host: str) -> Login | None:
    """What `docker login` stored, in its file or with a credential helper."""
    try:
        entry = docker_auth.load_config().resolve_authconfig(docker_auth.resolve_index_name(host)) or {}
    except (DockerException, ValueError, AttributeError, OSError) as error:
        raise BadInput(
            f"Docker's stored log-in for {host} cannot be read ({type(error).__name__}).",
            hint=f"Check Docker's config.json and its credential helper, or run `docker login {host}` again.",
        ) from None
    fields = {name.lower(): value for name, value in entry.items()}
    if not (secret := fields.get("identitytoken") or fields.get("password")):
        return None
    remember(secret)
    return Login(fields.get("username"), secret)


def _is_loopback(host: str) -> bool:
    name = urlsplit(f"//{host}").hostname or ""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _docker_calls_insecure(host: str) -> bool:
    try:
        listed = engine.info()["RegistryConfig"]["IndexConfigs"]
        return listed[host]["Secure"] is False
    except (Unavailable, KeyError, TypeError):
        return False


def _cause(error: BaseException) -> str:
    """The innermost reason, without the layers that urllib3 wraps around it."""
    inner = [getattr(error, "reason", None), *error.args, error.__cause__]
    return next((_cause(one) for one in inner if isinstance(one, BaseException)), str(error))[:300]


class Connection:
    def __init__(self, repository: Repository, bundle: Path) -> None:
        self.repository, self.bundle = repository, bundle
        self.login = stored_login(repository.host)
        is_hub = docker_auth.resolve_index_name(repository.host) == docker_auth.INDEX_NAME
        self._origin = f"https://{urlsplit(docker_auth.INDEX_URL).netloc if is_hub else repository.host}"
        self._authorization: str | None = None
        self._guard = threading.Lock()
        self._session = requests.Session()
        retry = Retry(3, connect=1, other=0, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504))
        retry = retry.new(
            allowed_methods=("GET", "HEAD"), raise_on_status=False, respect_retry_after_header=False
        )
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=retry))
        self._session.trust_env = not _is_loopback(repository.host)  # no proxy for those, as in Docker
        try:
            self._send("GET", f"{self._origin}/v2/", timeout=_TIMEOUTS[0]).close()
        except Broken as error:
            untrusted = "certificate verify failed" in error.message  # so it does speak TLS
            if untrusted or not (_is_loopback(repository.host) or _docker_calls_insecure(repository.host)):
                raise
            self._origin = f"http://{repository.host}"

    @property
    def plain_http(self) -> bool:
        return self._origin.startswith("http:")

    def _send(
        self, method: str, url: str, authorization: str | None = None, **options: Any
    ) -> requests.Response:
        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if authorization:  # as `auth`, or requests would put ~/.netrc's in its place
                request.headers["Authorization"] = authorization
            return request

        options = {"timeout": _TIMEOUTS, "verify": str(self.bundle), **options}
        with self.reading():
            return self._session.request(method, url, auth=sign, **options)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except requests.RequestException as error:
            host = self.repository.host
            hint = "Check the registry's name and the network, then run it again."
            if isinstance(error, requests.exceptions.SSLError):
                hint = f"If it has a CA of its own, put that in {CERTIFICATES / host}/ca.crt, as Docker asks."
            raise Broken(f"The connection to {host} failed: {_cause(error)}", hint=hint) from None

    def _refused(self) -> Unavailable:
        host = self.repository.host
        why = "refused Docker's log-in" if self.login else "needs a log-in, and Docker has none"
        return Unavailable(
            f"The registry {why} for {self.repository}.",
            hint=f"Run `docker login {host}`, with an account that has access to this repository.",
        )

    def _answer(self, challenge: str) -> str:
        login, basic = self.login, None
        if login and login.user is not None:
            basic = "Basic " + base64.b64encode(f"{login.user}:{login.secret}".encode()).decode()
        asked = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if challenge.lower().startswith("basic") and basic:
            return basic
        realm = asked.pop("realm", "")
        if not challenge.lower().startswith("bearer") or not (
            self.plain_http or realm.startswith("https://")
        ):
            raise self._refused()
        wanted = {"service": asked.get("service", ""), "scope": asked.get("scope", "").split()}
        if login and login.user is None:
            grant = {"grant_type": "refresh_token", "refresh_token": login.secret, "client_id": "envbuilder"}
            response = self._send("POST", realm, data={**wanted, **grant})
        else:
            response = self._send("GET", realm, basic, params=wanted)
        if response.status_code >= 500:
            raise Broken(f"The log-in service of {self.repository.host} answered {response.status_code}.")
        try:
            return "Bearer " + str(response.json().get("token") or response.json()["access_token"])
        except (ValueError, KeyError, AttributeError):
            raise self._refused() from None

    def request(
        self,
        method: str,
        path: str,
        *,
        headers: Mapping[str, str] | None = None,
        data: bytes | IO[bytes] | None = None,
    ) -> requests.Response:
        """`path` is within the repository, or an address that the registry gave. The body is not yet read."""
        url = urljoin(f"{self._origin}/v2/{self.repository.path}/", path)
        own = url.startswith(f"{self._origin}/")  # a storage service gets no log-in
        for first in (True, False):
            if data is not None and not isinstance(data, bytes):
                data.seek(0)
            sent = self._authorization if own else None
            response = self._send(method, url, sent, headers=headers, data=data, stream=True)
            if response.status_code != 401 or not (first and own):
                break
            response.close()
            with self._guard:
                self._authorization = self._answer(response.headers.get("WWW-Authenticate", ""))
        if response.status_code in (401, 403):
            raise self._refused()
        return response


@contextlib.contextmanager
def connect(repository: Repository) -> Iterator[Connection]:
    own = [*read_site().ca_bundles, *sorted((CERTIFICATES / repository.host).glob("*.crt"))]
    with tempfile.TemporaryDirectory(prefix="envbuilder-") as scratch:
        bundle = Path(scratch, "ca.pem")
        bundle.write_bytes(
            b"\n".join(path.read_bytes() for path in (Path(requests.utils.DEFAULT_CA_BUNDLE_PATH), *own))
        )
        yield Connection(repository, bundle)
