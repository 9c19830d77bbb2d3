"""What `overlap selftest` runs on a cluster's real links."""

from overlap.experiments.selftest.steps import run

__all__ = ["run"]
