"""What a job on one machine listens on, and how long its ranks live."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from overlap.distributed import rendezvous
from tests.cli.nodes import ENVIRONMENT, ROOT, read
from tests.cli.test_cluster import NEEDS_MPI, TRAIN

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
#: 127.0.0.1 and ::1, as /proc/net spells them.
LOOPBACK = {"0100007F", "00000000000000000000000001000000"}


def family(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [pid, *(p for file in lists for child in read(file).split() for p in family(int(child)))]


def listening(pids):
    """The address of each TCP socket on which these processes listen."""
    owned = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            owned.add(os.readlink(link))
    tables = (read(Path("/proc/net", name)).splitlines()[1:] for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table]
    return [r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in owned]


def is_running(pid):
    return read(Path(f"/proc/{pid}/stat")).rpartition(") ")[2][:1] not in ("", "Z")


def kill_the_launcher(command, folder):
    """Where the job listened as it trained, and the processes that outlived their launcher."""
    command = [*command, "train.steps=100000", f"--out={folder}"]
    environment = {k: v for k, v in ENVIRONMENT.items() if not k.endswith("_SOCKET_IFNAME")}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL) as job:
        while not read(folder / "metrics.jsonl"):
            assert job.poll() is None
            time.sleep(0.05)
        processes = family(job.pid)
        addresses = listening(processes)
        job.kill()
    deadline = time.monotonic() + 30
    while (alive := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in alive:
        os.kill(pid, signal.SIGKILL)
    assert len(processes) >= 3
    return addresses, alive


@pytest.fixture(scope="module")
def killed_job(tmp_path_factory):
    command = [sys.executable, "-m", "overlap", *TRAIN, "--nproc=2"]
    return kill_the_launcher(command, tmp_path_factory.mktemp("job"))


def test_own_ranks_listen_on_loopback_only(killed_job):
    assert killed_job[0] and set(killed_job[0]) <= LOOPBACK


def test_own_ranks_end_with_their_launcher(killed_job):
    assert killed_job[1] == []


@pytest.mark.slow
def test_torchruns_ranks_end_with_it(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    assert kill_the_launcher([*torchrun, "-m", "--", "overlap", *TRAIN], tmp_path)[1] == []


@pytest.mark.slow
@NEEDS_MPI
def test_the_store_of_mpi_ranks_on_one_machine_is_on_loopback():
    code = (
        "import os; from tests.distributed.test_launching import listening, rendezvous\n"
        "rendezvous.local_rank(); before = listening([os.getpid()]); met = rendezvous.meet(60)\n"
        "after = listening([os.getpid()]); [after.remove(address) for address in before]\n"
        "print(*after); rendezvous._mpi().COMM_WORLD.barrier()"
    )
    command = ["mpiexec", "-n", "2", sys.executable, "-c", code]
    found = subprocess.check_output(command, env=ENVIRONMENT, text=True).split()
    assert len(found) == 1 and set(found) <= LOOPBACK


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_LOCALID": "3"}, 3),
        ({"SLURM_LOCALID": "0", "LOCAL_RANK": "5"}, 5),
        ({"SLURM_LOCALID": "0", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}, 2),
    ],
    ids=["srun", "torchrun inside", "mpirun inside"],
)
def test_the_innermost_launcher_numbers_the_ranks_of_a_node(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", {"RANK": "11", "WORLD_SIZE": "16", **variables})
    assert rendezvous.local_rank() == expected
