import pytest

from launch.setup_venv import requirements


@pytest.mark.parametrize(
    ("driver", "torch", "extras"),
    [(None, None, "[dev]"), (None, 13, "[dev]"), (13, 13, "[dev,cu13]"), (13, 12, "[dev,cu12]")],
)
def test_the_extra_follows_torch(driver, torch, extras):
    assert requirements(driver, torch)[1].endswith(extras)


@pytest.mark.parametrize("torch", [None, 13])
def test_a_torch_that_cannot_use_the_gpu_is_refused(torch):
    with pytest.raises(SystemExit, match="driver runs CUDA 12"):
        requirements(12, torch)
