"""Two nodes on this machine, each with a torchrun agent, started by launch/torchrun.sh."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.ranks import free_port

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    **os.environ,
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    "OMP_NUM_THREADS": "1",
}


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def read(path):
    """Nothing, if its process has ended."""
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


class Nodes:
    """On loopback, or `apart` in network namespaces that one virtual cable joins."""

    def __init__(self, folder, apart):
        self.folder, self._agents = folder, []
        self._spaces = [f"overlap-{os.getpid()}-{node}" for node in range(2)] if apart else []
        self._addresses = ["10.213.0.1", "10.213.0.2"] if apart else ["127.0.0.1"] * 2

    def __enter__(self):
        if self._spaces:
            try:
                self._wire()
            except (OSError, subprocess.CalledProcessError):
                self.__exit__()
                pytest.skip("needs the ip command, and the right to make network namespaces")
        return self

    def _wire(self):
        first, second = self._spaces
        for space in self._spaces:
            ip("netns", "add", space)
        ip("-n", first, "link", "add", "cable", "type", "veth", "peer", "cable", "netns", second)
        for space, address in zip(self._spaces, self._addresses, strict=True):
            ip("-n", space, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", space, "link", "set", "cable", "up")
            ip("-n", space, "link", "set", "lo", "up")

    def cut(self):
        ip("-n", self._spaces[1], "link", "set", "cable", "down")

    def start(self, *arguments, ranks_per_node=2, **variables):
        shared = {"NODES": 2, "RANKS_PER_NODE": ranks_per_node, "PORT": free_port(), **variables}
        shared |= {"HEAD": self._addresses[0]}
        if self._spaces:
            shared |= {"GLOO_SOCKET_IFNAME": "cable", "NCCL_SOCKET_IFNAME": "cable"}
        for node, address in enumerate(self._addresses):
            own = {"PET_LOCAL_ADDR": address, "PET_RDZV_CONF": f"is_host={int(node == 0)}"}
            inside = ["ip", "netns", "exec", self._spaces[node]] if self._spaces else []
            with (self.folder / f"node{node}.log").open("w") as log:
                agent = subprocess.Popen(
                    [*inside, ROOT / "launch/torchrun.sh", *arguments],
                    env=ENVIRONMENT | own | {key: str(value) for key, value in shared.items()},
                    cwd=self.folder,
                    stdout=log,
                    stderr=log,
                )
            self._agents.append(agent)

    def log(self, *nodes):
        return "".join((self.folder / f"node{node}.log").read_text() for node in nodes or (0, 1))

    def until(self, condition):
        while not condition():
            assert any(agent.poll() is None for agent in self._agents) or condition(), self.log()
            time.sleep(0.02)

    def wait(self):
        return [agent.wait() for agent in self._agents]

    def workers(self):
        """The process of each rank that is alive."""
        found = {}
        for agent in self._agents:
            for children in Path(f"/proc/{agent.pid}/task").glob("*/children"):
                for pid in read(children).split():
                    variables = read(Path(f"/proc/{pid}/environ")).split("\0")
                    found |= {int(v[5:]): int(pid) for v in variables if v.startswith("RANK=")}
        return found

    def __exit__(self, *_):
        for pid in [*self.workers().values(), *(a.pid for a in self._agents if a.poll() is None)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.wait()
        for space in self._spaces if shutil.which("ip") else ():
            subprocess.run(["ip", "netns", "delete", space], capture_output=True)
