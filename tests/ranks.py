"""Rank processes that live through many tests, because starting one takes seconds."""

import gc
import multiprocessing
import os
import pickle
import socket
import traceback
import warnings
from multiprocessing.connection import wait

import torch

import overlap
from overlap.a2a.host import HostTransport
from overlap.distributed import world
from overlap.runtime import spec

_runtimes = {}
# So that the tests' calls, though small, also have several pieces, and wait for their counts.
HostTransport.least_piece_bytes, spec.SMALL_CALL_BYTES = 2**19, 2**15


def new_runtime(**settings):
    """Left to `auto`, the tests' small calls would use neither chunks nor lanes."""
    return overlap.Runtime(**{"comm_sms": 20, "chunks": 4, **settings})


def shared_runtime(**settings):
    """One runtime for each set of settings. Its buffers carry over from test to test."""
    key = tuple(sorted(settings.items()))
    if key not in _runtimes:
        _runtimes[key] = new_runtime(**{"timeout": 60, **settings})
    return _runtimes[key]


def close_runtimes():
    while _runtimes:
        _runtimes.popitem()[1].close()


def free_port():
    """It is left in TIME_WAIT, so for a minute only a server that names it can get it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return probe.getsockname()[1]


def _serve(rank, size, port, device, pipe):
    if device == "cpu":
        gc.freeze()  # or every collection walks all that was imported, and copies its pages
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    warnings.filterwarnings("ignore", message=".*ranks share.*")
    torch.set_num_threads(1)
    world.join(world.choose_device(device), 300)
    while True:
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            reply = (None, function(*args, **kwargs))
        except BaseException:
            reply = (traceback.format_exc(), None)
        pipe.send_bytes(pickle.dumps(reply))


class Pool:
    """`size` ranks. A test that fails on one takes them all down, and the next gets new ones."""

    def __init__(self, size, device):
        self.size, self.device = size, device
        self._processes, self._pipes = [], []

    def _start(self):
        # A fork saves seconds of imports, but may have looked at the GPUs already.
        context = multiprocessing.get_context("forkserver" if self.device == "cpu" else "spawn")
        multiprocessing.set_forkserver_preload(["overlap", "peft"])
        port = free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, port, self.device, theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def send(self, function, *args, **kwargs):
        """Have every rank call a module-level function."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))

    def run(self, function, *args, **kwargs):
        """The same, and return the results by rank."""
        results = {}
        try:
            self.send(function, *args, **kwargs)
            while len(results) < self.size:
                for pipe in wait([pipe for pipe in self._pipes if pipe not in results]):
                    error, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert error is None, f"rank {self._pipes.index(pipe)}:\n{error}"
        except BaseException:
            self.stop(patience=0)
            raise
        return [results[pipe] for pipe in self._pipes]

    def tidy(self):
        """Every open runtime has threads that wake several times a second."""
        if self._processes:
            self.run(close_runtimes)

    def stop(self, patience=20):
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(patience)
            process.kill()
        self._processes, self._pipes = [], []
