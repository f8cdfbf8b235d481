"""HTTP to one server: its key, time-outs and retries, and answers of bounded size and known shape."""

import base64
import json
import os
import random
import re
import ssl
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import count
from time import monotonic, perf_counter, sleep
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

import httpx
from pydantic import TypeAdapter, ValidationError

from gates.common.errors import InputError, ServerError
from gates.common.passwords import SHORTEST_KEY, real_url, replace_credentials, revealed
from gates.common.text import one_line, quoted
from gates.settings.server import ServerSettings

MAX_BYTES = 256 << 20
MAX_QUOTED = 300
BUSY = (429, 502, 503, 504)
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 15.0
_ERROR = re.compile(rb'\s*\{\s*"(error"|object":\s*"error")')

T = TypeVar("T")
Body = dict[str, Any]
Enough = Callable[[int, bytes], bool]
"""Says whether to close a stream, from the number of its events so far and the data of the last."""


class Refused(InputError):
    """The server understood a request, and will not serve it."""


class Answer(NamedTuple):
    status: int
    pieces: list[tuple[float, bytes]]
    """The body as it came, with the seconds from the request to each piece."""
    retry_after: float

    @property
    def content(self) -> bytes:
        return b"".join(piece for _, piece in self.pieces)

    def events(self) -> Iterator[tuple[float, bytes]]:
        """The data of each server-sent event, with the seconds from the request to its arrival."""
        rest = b""
        for seconds, piece in self.pieces:
            arrived, rest = _split_events(rest + piece)
            yield from ((seconds, data) for data in arrived)


def _split_events(stream: bytes) -> tuple[list[bytes], bytes]:
    """The data of each complete event, and the bytes after the last line."""
    *lines, rest = stream.split(b"\n")
    found = (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:"))
    return [data for data in found if data != b"[DONE]"], rest


class Client:
    """Any number of threads may share it."""

    def __init__(self, settings: ServerSettings, busy: Collection[int] = BUSY) -> None:
        """A request that is answered with a status in `busy` is sent again."""
        self.settings, self._busy = settings, busy
        url, key = _parse(real_url(str(settings.url))), _key(settings.api_key_env)
        if key and url.userinfo:
            raise InputError("server.url holds a user, and server.api_key_env names a key. Remove either.")
        self.url = str(url.copy_with(userinfo=b"")).rstrip("/").removesuffix("/v1")
        self._secrets = _spellings(key, url)
        self._http = httpx.Client(
            auth=(url.username, url.password) if url.userinfo else None,
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(settings.timeout_seconds, connect=min(10, settings.timeout_seconds)),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=2),
            verify=ssl.create_default_context(),
            # A redirect or the environment's proxy would take the key to another address.
            follow_redirects=False,
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()

    def wait(self, path: str) -> None:
        """Return once the server listens, and no longer says at `path` that it is loading."""
        start, settings = monotonic(), self.settings
        while True:
            try:
                if self._exchange(path, None).status != httpx.codes.SERVICE_UNAVAILABLE:
                    return
            except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
                raise self._stalled(path) from error
            except httpx.RequestError as error:
                if monotonic() - start >= settings.connect_seconds:
                    raise InputError(
                        f"No server answers at {self.url} ({self.quote(str(error))}). Check server.url; "
                        "to wait for a server that is still starting, raise server.connect_seconds."
                    ) from error
            else:
                if monotonic() - start >= settings.load_seconds:
                    raise self.fault(
                        f"is still not ready after {settings.load_seconds:g} s",
                        "Read its log, or raise server.load_seconds.",
                    )
            sleep(FIRST_PAUSE)

    def ask(self, path: str, shape: type[T], body: Body | None = None) -> T:
        """POST, or GET where there is no body."""
        return self.read(path, shape, self._accepted(path, body).content)

    def offered(self, path: str, shape: type[T], body: Body | None = None) -> T | None:
        """`ask`, for what not every server or version has."""
        with suppress(ValidationError):
            return _adapter(shape).validate_json(self.text(path, body), strict=True)
        return None

    def text(self, path: str, body: Body | None = None) -> str:
        """Empty where the server does not offer it."""
        answer = self.send(path, body)
        return answer.content.decode(errors="replace") if answer.status == httpx.codes.OK else ""

    def events(self, path: str, shape: type[T], body: Body) -> Iterator[tuple[float, T]]:
        """Server-sent events, each with the seconds from the request to its arrival."""
        for seconds, data in self._accepted(path, body).events():
            yield seconds, self.read(path, shape, data)

    def read(self, path: str, shape: type[T], content: bytes) -> T:
        try:
            return _adapter(shape).validate_json(content, strict=True)
        except ValidationError as error:
            if _ERROR.match(content):  # as in a stream, whose status has been sent already
                raise self.fault(f"failed at {path} ({self.error_in(content)})", "Read its log.") from None
            first = error.errors()[0]
            detail = self.quote(f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}")
            raise self.fault(f"gave a malformed answer at {path} ({detail})") from None

    def error_in(self, content: bytes) -> str:
        """The server's own message in the body of a failure."""
        return self._complaint(Answer(httpx.codes.OK, [(0, content)], 0))

    def quote(self, text: str) -> str:
        """A server's words, fit to print and to store."""
        return one_line(self._without_secrets(text))

    def _without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            whole_word = len(secret) < SHORTEST_KEY
            text = re.sub(
                rf"(?<!\w){re.escape(secret)}(?!\w)" if whole_word else re.escape(secret), "***", text
            )
        return text.strip()[:MAX_QUOTED]

    def fault(self, what: str, remedy: str = "Read its log, and check server.kind.") -> ServerError:
        return ServerError(f"The server at {self.url} {what}. {remedy}")

    def _accepted(self, path: str, body: Body | None) -> Answer:
        answer = self.send(path, body)
        status = answer.status
        if status == httpx.codes.OK:
            return answer
        what = f"answered HTTP {status} at {path} ({self._complaint(answer)})"
        if httpx.codes.is_server_error(status):
            raise self.fault(what, "Read its log.")
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            remedy = "Set server.api_key_env to the name of the variable that holds its key."
        elif httpx.codes.is_redirect(status):
            remedy = "Redirects are not followed: set server.url to the final address."
        elif status in (httpx.codes.NOT_FOUND, httpx.codes.METHOD_NOT_ALLOWED):
            remedy = "Check server.url, server.kind and server.model."
        else:
            raise Refused(f"The server at {self.url} {what}. Change the run or the server to fit.")
        raise InputError(f"The server at {self.url} {what}. {remedy}")

    def _complaint(self, answer: Answer) -> str:
        said: Any = answer.content[: 1 << 16].decode(errors="replace")
        with suppress(ValueError, RecursionError):
            said = json.loads(said)
        for key in ("error", "message", "detail"):
            said = said.get(key, said) if isinstance(said, dict) else said
        # In quotes, since a server may repeat the prompt, and public reports leave out what is quoted.
        words = self._without_secrets(str(said)).rstrip(".")
        return quoted(words) if words else "no reason given"

    def send(self, path: str, body: Body | None, enough: Enough | None = None) -> Answer:
        """The answer, whatever its status, after any retries."""
        for attempt in count():
            asked_pause = 0.0
            try:
                answer = self._exchange(path, body, enough)
            except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
                raise self._stalled(path) from error
            except httpx.RequestError as error:
                what = f"stopped answering ({self.quote(str(error)) or type(error).__name__})"
                remedy = "Read its log: it may have died."
            else:
                if answer.status not in self._busy:
                    return answer
                what = f"keeps answering HTTP {answer.status} ({self._complaint(answer)})"
                remedy = "Read its log, lower generation.batch_size, or raise server.retries."
                asked_pause = answer.retry_after
            if attempt >= self.settings.retries:
                break
            # Threads that were refused together must not come back together.
            pause = FIRST_PAUSE * 2 ** min(attempt, 10) * random.Random().uniform(0.75, 1.25)
            sleep(min(LONGEST_PAUSE, max(pause, asked_pause)))
        raise self.fault(what, remedy)

    def _exchange(self, path: str, body: Body | None, enough: Enough | None = None) -> Answer:
        """With `enough`, the time-out applies to each event, since that bounds their number."""
        start, size, pieces = perf_counter(), 0, []
        events, rest, deadline = 0, b"", self.settings.timeout_seconds
        with self._http.stream("GET" if body is None else "POST", self.url + path, json=body) as response:
            for piece in response.iter_bytes():
                seconds, size = perf_counter() - start, size + len(piece)
                if seconds > deadline:
                    raise self._stalled(path)
                if size > MAX_BYTES:
                    raise self.fault(f"sent more than {MAX_BYTES >> 20} MiB at {path}", "Lower server.top_k.")
                pieces.append((seconds, piece))
                if not enough:
                    continue
                arrived, rest = _split_events(rest + piece)
                if arrived:
                    events, deadline = events + len(arrived), seconds + self.settings.timeout_seconds
                    if enough(events, arrived[-1]):
                        break
        pause = response.headers.get("Retry-After", "")
        return Answer(response.status_code, pieces, float(pause) if pause.isdecimal() else 0)

    def _stalled(self, path: str) -> ServerError:
        return self.fault(
            f"did not answer at {path} within {self.settings.timeout_seconds:g} s",
            "Read its log, lower generation.batch_size, or raise server.timeout_seconds.",
        )


def _adapter(shape: type[T]) -> TypeAdapter[T]:
    return _built(shape)  # type: ignore[arg-type]


_built = cache(TypeAdapter)


def _parse(text: str) -> httpx.URL:
    """The message never quotes the text, in which a password may be anywhere."""
    with suppress(httpx.InvalidURL):
        url = httpx.URL(replace_credentials(text, lambda part: quote(unquote(part), safe="")))
        plain = url.host and not url.query and not url.fragment and "@" not in url.path
        if url.scheme in ("http", "https") and plain and 0 <= (url.port or 0) < 2**16:
            return url
    raise InputError("server.url is not an address such as http://127.0.0.1:8000. Give one, with no query.")


def _spellings(key: str | None, url: httpx.URL) -> list[str]:
    """Each form in which a server may repeat the credentials, the longest first."""
    secrets = {key or "", url.password}
    if url.userinfo:
        secrets.add(base64.b64encode(f"{url.username}:{url.password}".encode()).decode().rstrip("="))
    if not url.password or len(url.username) >= SHORTEST_KEY:
        secrets.add(url.username)
    forms = {form for each in secrets for form in (each, quote(each, safe=""), json.dumps(each)[1:-1])}
    return sorted(forms - {""}, key=len, reverse=True)


def _key(variable: str | None) -> str | None:
    if variable is None:
        return None
    key = os.environ.get(revealed(variable), "").strip()
    if not key or not (key.isascii() and key.isprintable()):
        raise InputError(
            "The variable that server.api_key_env names is not set, or holds more than one line of ASCII. "
            "Export the key in it. The setting takes the variable's name, never the key."
        )
    return key
