"""An OpenAI-compatible server on the loopback interface, whose every response a test scripts.

    with ScriptedServer(lambda prompt: "text") as server:
        settings = Settings(llm_model="scripted", llm_base_url=server.url)

`respond(prompt)` returns text, a `Reply`, or one of the faults below. It runs on the request's own thread, so it may
block, and `server.current` is that request.
"""

import contextlib
import json
import socket
import struct
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    path: str
    headers: dict  # names in lower case
    body: dict

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"]

    @property
    def limit(self):
        return self.body.get("max_tokens", self.body.get("max_completion_tokens"))


@dataclass
class Reply:
    """`usage` is (prompt tokens, reply tokens), None to leave it out, or by default four characters a token."""

    text: object
    finish_reason: str = "stop"
    usage: object = "counted"


@dataclass
class Status:
    code: int
    message: str = "scripted error"
    headers: dict = field(default_factory=dict)


@dataclass
class Raw:
    body: bytes
    code: int = 200
    headers: dict = field(default_factory=dict)


class Hang:
    """Never responds."""


class Drip:
    """Sends a byte now and then, without end."""


class Flood:
    """Sends bytes as fast as it can, without end."""


class Reset:
    """Resets the connection."""


class CutShort:
    """Closes the connection in the middle of the body."""


def in_turn(*responses):
    """A `respond` that gives these one after another, and then the last again and again."""
    left, lock = list(responses), threading.Lock()

    def respond(prompt):
        with lock:
            return left.pop(0) if len(left) > 1 else left[0]

    return respond


@contextlib.contextmanager
def dead_url():
    """A URL that refuses connections: its port is held, and nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/v1"


class ScriptedServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.errors = []
        self.closing = threading.Event()
        self.arrived = threading.Condition()
        self.local = threading.local()

    @property
    def current(self):
        return self.local.request

    def wait_for_requests(self, count):
        with self.arrived:
            assert self.arrived.wait_for(lambda: len(self.requests) >= count, timeout=120)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
        if self.errors:  # raised by `respond`
            raise self.errors[0]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server = self.server
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        if len(body) < length:  # the client has left
            return
        request = Request(self.path, {name.lower(): value for name, value in self.headers.items()}, json.loads(body))
        server.local.request = request
        with server.arrived:
            server.requests.append(request)
            server.arrived.notify_all()
        try:
            response = server.respond(request.prompt)
        except Exception as error:
            server.errors.append(error)
            response = Status(401, "the script failed")
        with contextlib.suppress(ConnectionError):
            self.act(Reply(response) if isinstance(response, str) else response, request)

    def act(self, response, request):
        match response:
            case Reply(text, finish_reason, usage):
                message = {"role": "assistant", "content": text}
                data = {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}
                if usage == "counted":
                    usage = len(request.prompt) // 4 + 1, len(text or "") // 4 + 1
                if usage is not None:
                    data["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
                self.act(Raw(json.dumps({"object": "chat.completion", **data}).encode()), request)
            case Status(code, message, headers):
                self.act(Raw(json.dumps({"error": {"message": message}}).encode(), code, headers), request)
            case Raw(body, code, headers):
                self.begin(code, {"Content-Length": len(body), **headers})
                self.wfile.write(body)
            case Hang():
                self.server.closing.wait()
            case Drip() | Flood():
                self.begin(200, {})
                pause, size = (0.02, 1) if isinstance(response, Drip) else (0, 1 << 16)
                while not self.server.closing.wait(pause):
                    self.wfile.write(b" " * size)
            case Reset():
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.connection.close()
            case CutShort():
                self.begin(200, {"Content-Length": 1000})
                self.wfile.write(b'{"choices": [')
            case _:
                self.server.errors.append(TypeError(f"respond returned {response!r}"))

    def begin(self, code, headers):
        self.send_response(code)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
