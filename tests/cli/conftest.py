import sys
import warnings

import pytest

from overlap.cli import main


@pytest.fixture
def overlap_command(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, and gives its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["overlap", *arguments])
        monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
