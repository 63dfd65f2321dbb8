"""A real OpenAI-compatible server with a small model, on the loopback interface.

with model_server() as server:
    settings = Settings(llm_model=server.model, llm_base_url=server.url)
"""

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 600  # the first start downloads the model


class Server(NamedTuple):
    url: str
    model: str


@contextlib.contextmanager
def model_server():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", MODEL]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(
                        f"the model server did not start:\n{log.read().decode(errors='replace')[-4000:]}"
                    )
                time.sleep(0.25)
            yield Server(f"http://127.0.0.1:{port}/v1", MODEL)
        finally:
            process.kill()  # asked politely, it would first finish the reply it is writing
            process.wait()


def _is_healthy(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
