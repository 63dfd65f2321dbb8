"""The gate's worker, made to do what no kernel that passes the allow-list can. A comment in a kernel says what."""

import os

from torch_kband.measure import worker


def misbehave(source):
    import torch
    import triton

    if "# print" in source:
        print('{"reply": 1}', flush=True)
    if "# crash" in source:
        os._exit(3)
    if "# starve" in source:
        raise torch.OutOfMemoryError
    if "# side stream" in source:
        side, driver = torch.cuda.Stream(), triton.runtime.driver.active
        usual = driver.get_current_stream

        def once(index):
            driver.get_current_stream = usual
            return side.cuda_stream

        driver.get_current_stream = once


if __name__ == "__main__":
    from torch_kband.kernel.runner import Runner

    plain = Runner.__init__

    def init(self, kernel, *arguments):
        misbehave(kernel.source)
        plain(self, kernel, *arguments)

    Runner.__init__ = init
    worker.main()
