"""Creates `.venv` with the pinned packages and the CUDA extra that fits this machine.

`make` runs it with the system's Python, so it uses the standard library alone.
"""

import ctypes
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / "bin" / "python"
#: PyPI's torch is built for CUDA 13. Drivers older than 580 need PyTorch's own CUDA 12 build.
CUDA_12_WHEELS = "https://download.pytorch.org/whl/cu126"


def driver_cuda() -> int | None:
    """The newest major version of CUDA that the driver runs; None if there is no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return None
    return version.value // 1000


def torch_cuda() -> int | None:
    """The major version of CUDA that the installed torch is built for."""
    code = "import torch; print(torch.version.cuda or '')"
    found = subprocess.check_output([PYTHON, "-W", "ignore", "-c", code], text=True).strip()
    return int(found.split(".")[0]) if found else None


def requirements(driver: int | None, torch: int | None) -> list[str]:
    """What to install beside torch."""
    if driver is None:
        # A CUDA build of torch brings the compiler that the tests need; a CPU build does not.
        compiler = [] if torch else ["nvidia-cuda-nvrtc==13.0.88", "cuda-bindings==13.0.3"]
        return ["-e", f"{ROOT}[dev]", *compiler]
    if torch is None or torch > driver:
        build = f"CUDA {torch}" if torch else "the CPU"
        sys.exit(f"The driver runs CUDA {driver}, but pip installed a torch for {build}.")
    return ["-e", f"{ROOT}[dev,cu{torch}]"]


def install(*arguments: str) -> None:
    """Run pip in the environment, under the constraints."""
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "-c", str(ROOT / "constraints.txt")]
    if subprocess.run([*pip, *arguments], check=False).returncode:
        sys.exit("pip failed; see above.")


def main() -> None:
    """Set the environment up."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("overlap needs Python 3.11 or newer: make run PYTHON=python3.12")
    if not PYTHON.exists():
        venv.create(PYTHON.parents[1], with_pip=True, symlinks=True)
    driver = driver_cuda()
    print(f"Installing into .venv, for {f'CUDA {driver}' if driver else 'the CPU'}", flush=True)
    install("torch", *(["--index-url", CUDA_12_WHEELS] if driver == 12 else []))
    install(*requirements(driver, torch_cuda()))


if __name__ == "__main__":
    main()
