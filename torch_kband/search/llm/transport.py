"""One HTTP request through the `openai` client, with no retry and no trust in the server."""

import json
import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch_kband.search.llm.address import Address

THREAD_NAME = "kband-llm"
CONNECT_SECONDS = 5.0
MAX_BODY_BYTES = 4 << 20


class NoResponse(Exception):
    """The message says what the endpoint did, and holds no credentials."""

    def __init__(self, message: str, reached: bool) -> None:
        super().__init__(message)
        self.reached = reached


class _TooLarge(Exception):
    pass


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    text: str

    def json(self) -> Any:
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return None


class Transport:
    def __init__(self, address: Address) -> None:
        import openai

        headers = {"Content-Type": "application/json", "Accept": "application/json", "Accept-Encoding": "identity"}
        headers["User-Agent"] = f"torch-kband OpenAI/Python {openai.__version__}"
        if address.authorization:
            headers["Authorization"] = address.authorization

        class Guarded(openai.DefaultAsyncHttpxClient):
            async def send(self, request: Any, **_: Any) -> Any:
                # Only the body is kept: the client fills headers from OPENAI_* variables meant for another endpoint.
                own = self.build_request("POST", address.url, headers=headers, content=request.content)
                response = await super().send(own, stream=True, follow_redirects=False)
                body = bytearray()
                try:
                    async for chunk in response.aiter_bytes():
                        body += chunk
                        if len(body) > MAX_BODY_BYTES:
                            raise _TooLarge
                finally:
                    await response.aclose()
                kept = {name: value for name, value in response.headers.items() if name.startswith("retry-after")}
                return type(response)(response.status_code, headers=kept, content=bytes(body), request=request)

        self._address = address
        self._client = openai.AsyncOpenAI(
            api_key="unused",
            base_url=address.origin,
            max_retries=0,
            http_client=Guarded(
                timeout=openai.Timeout(None, connect=CONNECT_SECONDS),  # the caller sets a total deadline
                trust_env=not (address.is_local and address.origin.startswith("http:")),  # no proxy to this machine
            ),
        )
        for name in list(logging.root.manager.loggerDict):
            if name.startswith(("openai", "httpx", "httpcore")):
                logging.getLogger(name).addFilter(_is_from_another_thread)

    async def post(self, body: Mapping[str, Any]) -> Response:
        import openai

        response: Any
        try:
            response = (await self._client.chat.completions.with_raw_response.create(**body)).http_response
        except openai.APIStatusError as error:
            response = error.response
        except Exception as error:  # a bad response can raise outside OpenAIError
            raise self._explain(error) from None
        return Response(response.status_code, dict(response.headers), response.content.decode("utf-8-sig", "replace"))

    async def close(self) -> None:
        await self._client.close()

    def _explain(self, error: BaseException) -> NoResponse:
        chain = [error]
        while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
            chain.append(inner)
        if any(isinstance(link, _TooLarge) for link in chain):
            return NoResponse(f"sent a reply of more than {MAX_BODY_BYTES >> 20} MiB", reached=True)
        kinds = {type(link).__name__ for link in chain}
        if "ConnectTimeout" in kinds:
            return NoResponse(f"accepted no connection in {CONNECT_SECONDS:g} s", reached=False)
        detail = self._address.quote(next((str(link) for link in reversed(chain) if str(link)), type(error).__name__))
        if kinds & {"ConnectError", "ProxyError", "LocalProtocolError", "InvalidURL", "UnicodeEncodeError"}:
            return NoResponse(f"cannot be reached ({detail})", reached=False)
        return NoResponse(f"broke off its reply ({detail})", reached=True)


def _is_from_another_thread(_: logging.LogRecord) -> bool:
    """These libraries log URLs and response headers, and either can hold a key. The user's own requests still log."""
    return threading.current_thread().name != THREAD_NAME
