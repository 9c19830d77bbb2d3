"""A job of fresh processes, some of which may die. Rank 0 serves the store."""

import multiprocessing
import os
import time
from multiprocessing.connection import wait

import torch

from tests.ranks import free_port


def _rank(variables, pipe, function, args):
    os.environ.update(variables)
    torch.set_num_threads(1)
    pipe.send(function(*args))


def run_job(size, function, *args, seconds=60, **variables):
    """What each rank returned within the time; ranks that died or hung are left out."""
    context = multiprocessing.get_context("forkserver")
    multiprocessing.set_forkserver_preload(["overlap", "peft"])
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes, pipes, results = [], {}, {}
    try:
        for rank in range(size):
            ours, theirs = context.Pipe()
            own = shared | variables | {"RANK": str(rank)}
            processes.append(context.Process(target=_rank, args=(own, theirs, function, args)))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        deadline = time.monotonic() + seconds
        while pipes and (ready := wait(list(pipes), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = pipes.pop(pipe)
                try:
                    results[rank] = pipe.recv()
                except EOFError:
                    continue
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results
