"""A process that checks techniques, so that a kernel that crashes or hangs takes nothing else with it."""

from typing import Any

from torch_kband.measure.serve import Message, Server


def main() -> None:
    server = Server()

    import torch

    from torch_kband.search.techniques import trial

    torch.set_num_threads(1)

    def answer(request: str, *arguments: Any) -> Message:
        try:
            return getattr(trial, request)(*arguments)
        except trial.Failed as error:
            return {"fault": str(error)}

    server.serve(answer)


if __name__ == "__main__":
    main()
