"""The worker process. It serves one gate at a time, as its examiner or as its baseline."""

from typing import Any

from torch_kband.garbage import collection_paused
from torch_kband.measure.serve import Message, Server


def main() -> None:
    server = Server()

    with collection_paused():
        import torch

        from torch_kband.measure.examiner import Examiner
        from torch_kband.measure.session import Session, release_memory
        from torch_kband.measure.tolerance import Fault

    torch.set_grad_enabled(False)
    session: Session | None = None

    def answer(request: str, *arguments: Any) -> Message:
        nonlocal session
        if request == "open_examiner":
            folder, memory_limit = arguments
            session = Examiner(folder, memory_limit, server.send)
        elif request == "open_baseline":
            with collection_paused():
                from torch_kband.measure.baseline import InductorSession

            session = InductorSession(arguments[0], server.send, *arguments[1:])
        elif request == "close":
            session = None
            release_memory()
        else:
            try:
                return getattr(session, request)(*arguments)
            except Fault as fault:
                return {"fault": str(fault)}
        return {}

    server.serve(answer, in_use=lambda: session is not None)


if __name__ == "__main__":
    main()
