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
