"""What the wheel holds, and what a user is told when a package is missing or is the wrong one."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from overlap.cuda import compiler, packages
from overlap.errors import DeviceError
from overlap.experiments.doctor import machine

ROOT = Path(__file__).parents[1]


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(kind, source):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    run(sys.executable, "-c", code, folder=source)
    (built,) = (source / "dist").iterdir()
    return built


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """By way of an sdist, and from a copy: a checkout's egg-info would fill the gaps."""
    source, unpacked = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("sdist")
    shutil.copytree(ROOT / "overlap", source / "overlap")
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    with tarfile.open(build("sdist", source)) as sdist:
        sdist.extractall(unpacked, filter="data")
    return build("wheel", next(unpacked.iterdir()))


def test_the_wheel_holds_every_file_and_the_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    files = {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "overlap").rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in packed if name.startswith("overlap/")} == files
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in packed)


def repository(folder):
    """A git URL with the tracked files as they are now, committed or not."""
    for name in run("git", "ls-files", folder=ROOT).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (("init",), ("add", "."), (*author, "commit", "--message=all")):
        run("git", *command, folder=folder)
    return f"moe-overlap @ git+file://localhost{folder}"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_an_installation_runs_outside_the_checkout(request, source, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python, overlap = home / "bin/python", home / "bin/overlap"
    package = (
        request.getfixturevalue("wheel") if source == "wheel" else repository(tmp_path / "git")
    )
    install = ["install", "--no-deps", package]
    run(sys.executable, "-m", "pip", "--python", python, *install, folder=tmp_path)
    # Lends it our dependencies, but not our .pth files, which lead to the checkout.
    (packages,) = home.glob("lib/*/site-packages")
    ours = Path(sysconfig.get_path("purelib"))
    (packages / "dependencies.pth").write_text(str(ours))
    (packages / "nvidia").symlink_to(ours / "nvidia")  # NVRTC is not looked for along sys.path

    found = run(python, "-c", "import overlap; print(overlap.__file__)", folder=tmp_path)
    assert found.startswith(str(packages))
    run(overlap, "train", "train.steps=2", "--out", "trained", folder=tmp_path)
    assert len((tmp_path / "trained/metrics.jsonl").read_text().splitlines()) == 2
    assert "No problems" in run(overlap, "doctor", folder=tmp_path)
    assert "gemm.Down" in run(overlap, "inspect", "gemm.Down", folder=tmp_path)


@pytest.fixture
def pretend(monkeypatch):
    """Sets torch's CUDA, and the distributions that are installed, as `name=version`."""

    def set_up(cuda, there=""):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(packages, "installed", dict(p.split("=") for p in there.split()).get)

    return set_up


@pytest.mark.parametrize(
    ("cuda", "there", "remove"),
    [
        (
            "13.0",
            "nvidia-nccl-cu13=2 nvidia-nccl-cu12=2 cupy-cuda12x=14 cuda-bindings=13.0",
            "cupy-cuda12x nvidia-nccl-cu12 nvidia-nccl-cu13",
        ),
        (
            "12.6",
            "nvidia-nccl-cu12=2 cupy-cuda12x=14 cupy-cuda13x=14",
            "cupy-cuda13x cupy-cuda12x",
        ),
        ("12.8", "cupy-cuda12x=14 cuda-bindings=13.0", "cuda-bindings"),
    ],
)
def test_the_wrong_extra_is_removed_with_what_it_overwrote(pretend, cuda, there, remove):
    pretend(cuda, f"moe-overlap=1 {there}")
    with pytest.raises(DeviceError) as error:
        packages.check_extra()
    assert str(error.value).endswith(
        f": pip uninstall -y {remove} && "
        f'pip install "moe-overlap[cu{cuda[:2]}]" "cuda-bindings=={cuda[:2]}.*"'
    )


@pytest.mark.parametrize("cuda", ["12.6", None])
def test_the_right_extra_passes_and_a_cpu_takes_any(pretend, cuda):
    pretend(cuda, "nvidia-nccl-cu12=2 cupy-cuda12x=14 cuda-bindings=12.9")
    assert packages.mismatch() is None


def test_the_doctor_sees_the_wrong_extra_without_a_gpu(pretend, monkeypatch):
    pretend("13.0", "cupy-cuda12x=14")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert any("pip uninstall -y cupy-cuda12x" in found.advice for found in machine.software())


def test_a_checkout_that_is_not_installed_goes_by_its_folder(pretend):
    pretend("12.6")
    with pytest.raises(DeviceError) as error:
        packages.require("a_package_that_is_not_there")
    assert str(error.value).endswith(f'pip install "{ROOT.resolve()}[cu12]"')


def no_library():
    raise RuntimeError("Failure finding libnvrtc.so")


@pytest.mark.parametrize("bindings", [None, SimpleNamespace(nvrtcVersion=no_library)])
@pytest.mark.parametrize(
    ("cuda", "library"), [(None, '"nvidia-cuda-nvrtc==13.*"'), ("12.6", "nvidia-cuda-nvrtc-cu12")]
)
def test_a_missing_compiler_says_what_to_install(pretend, monkeypatch, bindings, cuda, library):
    pretend(cuda)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", bindings)
    with pytest.raises(DeviceError) as error:
        compiler._bindings.__wrapped__()
    assert f'pip install "cuda-bindings=={(cuda or "13")[:2]}.*" {library}' in str(error.value)
