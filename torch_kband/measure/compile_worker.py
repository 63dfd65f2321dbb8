"""A process that compiles launches into Triton's cache. It imports no torch, so a dozen start in a second."""

from typing import Any

from torch_kband.measure.serve import Message, Server


def main() -> None:
    server = Server()

    from torch_kband.kernel.compiler import cuda_target, precompile, warm_up
    from torch_kband.kernel.errors import KernelError

    def answer(call: Any, capability: tuple[int, int]) -> Message:
        try:
            precompile(call, cuda_target(capability))
        except KernelError as error:
            return {"fault": str(error)}
        return {}

    warm_up()
    server.send({"ready": True})
    server.serve(answer)


if __name__ == "__main__":
    main()
