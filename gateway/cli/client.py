"""Talks to a running server, for the commands that need one."""

import json
import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from backends.errors import ConfigError

if TYPE_CHECKING:
    from gateway.settings import Settings

URL = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The server. Default: HEARTHGATE_URL, else the one that the settings describe.",
    ),
]
APIKey = Annotated[
    str | None,
    typer.Option(
        "--api-key", metavar="KEY", help="Default: HEARTHGATE_API_KEY, else the settings' own."
    ),
]
_CONNECT_SECONDS = 5
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class NoServerError(ConfigError):
    """Nothing listens at the address, or another program does."""


class RefusedError(ConfigError):
    """The server answered with an error."""

    def __init__(self, message: str, status: int, code: str | None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Client:
    """It follows no redirect and uses no proxy, so the key goes only to `url`."""

    def __init__(self, url: str, key: str | None = None, *, is_named: bool = True) -> None:
        self.url = _origin(url)
        self.key = key and key.strip()
        # Whether the user gave the address, and so expects a server there.
        self.is_named = is_named
        if self.key and not re.fullmatch(r"[!-~]+", self.key):
            raise ConfigError("--api-key: a key is printable ASCII without spaces")

    def get(self, path: str) -> Any:
        return self.call("GET", path)

    def get_if_there(self, path: str) -> Any:
        """None if there is no such server or model, unless the user has named the server."""
        try:
            return self.get(path)
        except (NoServerError, RefusedError) as error:
            is_absent = isinstance(error, NoServerError) or error.code == "model_not_found"
            if self.is_named or not is_absent:
                raise
            return None

    def call(self, method: str, path: str, body: Any = None) -> Any:
        """The JSON of the reply. It waits for as long as the server works."""
        with self._response(method, path, body) as response:
            return self._parse(response.read())

    def events(self, path: str, body: Any) -> Generator[Any, None, None]:
        """The JSON of each event of a stream. Closing it hangs up, which stops the work."""
        with self._response("POST", path, body) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    if (event := self._parse(line[5:])).get("error"):
                        raise self._refusal(event, 500)
                    yield event
        raise ConfigError(f"the server at {self.url} broke off")

    @contextmanager
    def _response(self, method: str, path: str, body: Any) -> Iterator[HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        data = None if body is None else json.dumps(body).encode()
        with closing(self._connect()) as connection:
            try:
                connection.request(method, urlsplit(self.url).path + path, data, headers)
                if (response := connection.getresponse()).status >= 300:
                    raise self._refusal(self._parse(response.read()), response.status)
                yield response
            except (HTTPException, ConnectionError) as error:
                raise ConfigError(f"the server at {self.url} broke off: {error!r}") from error

    def _connect(self) -> HTTPConnection:
        address = urlsplit(self.url)
        kind = HTTPSConnection if address.scheme == "https" else HTTPConnection
        connection = kind(address.netloc, timeout=_CONNECT_SECONDS)
        try:
            connection.connect()
        except ConnectionRefusedError:
            fix = "start one with `hearthgate serve`, or give its --url"
            raise NoServerError(f"no server is running at {self.url}; {fix}") from None
        except OSError as error:
            raise ConfigError(f"cannot reach {self.url}: {error.strerror or error}") from error
        connection.sock.settimeout(None)
        return connection

    def _parse(self, data: bytes) -> Any:
        try:
            if isinstance(parsed := json.loads(data), dict):
                return parsed
        except ValueError:
            pass
        raise self._stranger()

    def _stranger(self) -> NoServerError:
        return NoServerError(
            f"what answers at {self.url} is not Hearthgate; give the server's --url"
        )

    def _refusal(self, body: dict[str, Any], status: int) -> ConfigError:
        if not (isinstance(error := body.get("error"), dict) and "message" in error):
            return self._stranger()
        message = str(error["message"])
        if status == 401:
            fix = "Give --api-key or HEARTHGATE_API_KEY."
            message = f"{message.partition(' Send your key')[0]} {fix}"
        return RefusedError(message, status, error.get("code"))


def find_server(
    settings: "Settings", url: str | None = None, key: str | None = None, config: Path | None = None
) -> Client:
    """Flags come first, then the environment, then the settings. Nothing is sent yet.

    A server that was started with the same settings file is found on whatever port it has. With no
    file and no port to go by, so is any that has the same `home`.
    """
    from gateway.settings import addresses
    from gateway.settings.loading import settings_file

    server = settings.server
    key = key or (server.api_key.get_secret_value() if server.api_key else None)
    if named := url or os.environ.get("HEARTHGATE_URL"):
        return Client(named, key)
    host = _LOOPBACK.get(host := server.host.strip("[]"), host)
    host = f"[{host}]" if ":" in host else host
    file, has_port = settings_file(config), "port" in server.model_fields_set
    running = addresses.running(server.home, file, or_any=not (file or has_port))
    on_its_port = [each for each in running if urlsplit(each).port == server.port]
    if len(found := on_its_port or running) > 1:
        raise ConfigError(f"several servers are running; give the --url of one: {', '.join(found)}")
    return Client(found[0] if found else f"http://{host}:{server.port}", key, is_named=False)


def _origin(url: str) -> str:
    """Without the /v1 that the banner prints."""
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        address = urlsplit(url)
        is_valid = bool(address.hostname) and address.port != -1 and "@" not in address.netloc
    except ValueError:
        is_valid = False
    if not (is_valid and re.fullmatch(r"(?i)https?://[!-~]+", url)):
        raise ConfigError("the server's address should be a URL such as http://127.0.0.1:8000")
    return f"{address.scheme}://{address.netloc}{address.path.rstrip('/').removesuffix('/v1')}"
