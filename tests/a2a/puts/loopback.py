"""Ranks on one GPU whose NCCL sends from kernels, through the plugin in `loopback.cpp`."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from overlap.a2a.puts.gin import GinPort
from tests.ranks import Pool


def build(folder):
    library, source = Path(folder, "libnccl-net-loopback.so"), Path(__file__).with_suffix(".cpp")
    options = ["-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete"]
    subprocess.run(["g++", *options, source, "-o", library, "-ldl"], check=True)
    return library


class LoopbackPool(Pool):
    """NCCL looks for its plugin once in a process, so these ranks serve no other tests."""

    def __init__(self, size, library):
        super().__init__(size, "cuda")
        self._environment = {
            "NCCL_NET_PLUGIN": str(library),
            "NCCL_NET_PLUGIN_REF_COUNT": "1",  # or NCCL forgets it with its last communicator
            "NCCL_GIN_NCONTEXTS": "1",
            "CUDA_DEVICE_MAX_CONNECTIONS": "32",  # so that no copy queues behind a wait for it
        }

    def _start(self):
        with mock.patch.dict(os.environ, self._environment):
            super()._start()


@contextmanager
def loading_kernels():
    """The host does not run ahead of a wait.

    The plugin calls the driver, which a kernel's first use blocks until no other kernel runs. So a
    kernel that waits for the plugin meanwhile would run out of time. A network card has no need.
    """
    wait = GinPort.wait

    def wait_on_the_host(port, stream, *arguments):
        wait(port, stream, *arguments)
        if not torch.cuda.is_current_stream_capturing():
            stream.resolved().synchronize()

    with mock.patch.object(GinPort, "wait", wait_on_the_host):
        yield
