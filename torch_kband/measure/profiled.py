"""The process that Nsight Compute watches. It launches each kernel once, on fresh inputs."""

import json
import signal
import sys
from contextlib import nullcontext
from pathlib import Path


def main() -> None:
    folder, kernels_file, seconds = sys.argv[1:]
    signal.alarm(int(seconds))  # it must not keep the device if its parent dies

    import torch

    from torch_kband.kernel.plan import Kernel
    from torch_kband.kernel.runner import Runner
    from torch_kband.measure.session import Session

    session = Session(folder)
    kernels = map(Kernel.from_dict, json.loads(Path(kernels_file).read_text()))
    runners = [Runner(kernel, session.task.region, session.task.device) for kernel in kernels]
    with session.device_turn():
        inputs = session.fresh_inputs()
        with torch.cuda.profiler.profile() if session.on_gpu else nullcontext():
            for runner in runners:
                runner(*inputs)
            if session.on_gpu:
                torch.cuda.synchronize()


if __name__ == "__main__":
    main()
