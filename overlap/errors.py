"""The errors that overlap raises."""


class OverlapError(Exception):
    """The base of every error that overlap raises."""


class ConfigError(OverlapError, ValueError):
    """A setting is misspelt, out of range, or differs between ranks."""


class InputError(OverlapError, ValueError):
    """A call got tensors that it cannot take. The runtime stays usable."""


class DeviceError(OverlapError, RuntimeError):
    """The GPU, its driver or its compiler refused something."""


class ExchangeError(OverlapError, RuntimeError):
    """An exchange between ranks failed. The runtime raises it again on every later call."""


class CheckpointError(OverlapError, RuntimeError):
    """A checkpoint cannot be written, is damaged, or does not fit the model."""


def require_types(**arguments: tuple[object, type]) -> None:
    """Raise for the first argument that is not of its type."""
    for name, (value, kind) in arguments.items():
        if not isinstance(value, kind):
            raise InputError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or repr(error)
