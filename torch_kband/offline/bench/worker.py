"""The process that runs one file."""

import os
from dataclasses import asdict
from functools import partial
from pathlib import Path

from torch_kband.measure.serve import Message, Server
from torch_kband.offline.bench.run import Options


def _answer(server: Server, environment: dict[str, str], path: Path, options: Options) -> Message:
    os.environ.update(environment)
    from torch_kband.offline.bench.trial import Trial  # torch reads some variables as it is imported

    trial = Trial(path, options, lambda stage, row: server.send({"stage": stage, "row": asdict(row)}))
    return asdict(trial.run())


if __name__ == "__main__":
    server = Server()
    server.serve(partial(_answer, server))
