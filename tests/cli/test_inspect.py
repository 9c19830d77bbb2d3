import re
from pathlib import Path

import pytest

from overlap.cuda.compiler import PACKAGE
from overlap.experiments import kernels

PAGE = (Path(__file__).parents[2] / "docs/kernels.md").read_text()
PORTABLE = ["route", "route.backward", "count", "place", "signal"]
PORTABLE += ["dispatch", "copy", "combine", "plan", "assign", "lend", "collect", "throttle"]
PORTABLE += ["sort", "gemv.Up", "gemv.Down", "biases.Dots", "biases.Sums", "sum_picks"]


def test_every_kernel_is_in_the_catalogue():
    files = {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.cu")}
    by_nvcc = {"a2a/puts/put.cu", "a2a/puts/wait.cu"}  # which need the installed NCCL's headers
    assert {
        kernel.source.file for kernel in kernels.catalogue("sm_90a").values()
    } == files - by_nvcc


def test_the_list_has_each_kernels_resources(overlap_command):
    status, output, _ = overlap_command("inspect", "--arch", "sm_80")
    rows = re.findall(r"^ (\S+) +(\d+) +\d+ .* (\d+) $", output, re.M)
    assert status == 0 and [row[0] for row in rows] == PORTABLE
    for name, registers, spilled in rows:
        least = 0 if name in ("throttle", "signal") else 16
        assert least < int(registers) < 256 and spilled == "0"


def test_the_list_cuts_no_name_short(overlap_command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    output = overlap_command("inspect", "quantize_picks")[1]
    names = [name for name in kernels.catalogue("sm_90a") if name.startswith("quantize_picks")]
    assert re.findall(r"^ (quantize\S+)", output, re.M) == names != []


def test_the_docs_follow_the_real_code(overlap_command):
    table = re.findall(r"^\| [^|]+ \| `(.+)` \| (\**)`(.+)`\** \| `(.+)` \|$", PAGE, re.M)
    cuda, ptx, sass = (
        overlap_command("inspect", "copy", "--level", level)[1] for level in ("cuda", "ptx", "SASS")
    )
    portable = overlap_command("inspect", "copy", "--level=ptx", "--arch=sm_80")[1]
    cuda += (PACKAGE / "a2a/ops/mover.cuh").read_text()
    assert len(table) == 7
    for call, bold, instruction, machine in table:
        assert call in cuda and instruction in ptx and machine in sass
        assert (instruction in portable) == (not bold)
    assert "HGMMA" in overlap_command("inspect", "gemm.down", "--level=sass")[1]


def test_a_level_alone_prints_all(overlap_command):
    output = overlap_command("inspect", "--level=cuda")[1]
    assert output.count("__global__") == len(kernels.catalogue("sm_90a"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dispach"], "did you mean dispatch?"),
        (["gemm", "--arch=sm_80"], "the kernel for sm_80: 'gemm' is not one of route,"),
        (["--level=sas"], "did you mean sass?"),
        (["--arch=sm_70"], "--arch: 'sm_70' is not one of"),
    ],
)
def test_wrong_names(overlap_command, arguments, message):
    status, _, errors = overlap_command("inspect", *arguments)
    assert status == 2 and message in errors
