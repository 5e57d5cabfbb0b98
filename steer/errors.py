"""The exception hierarchy. Every user error raises one of these, with a message that names the cause."""


class SteerError(Exception):
    """The base class of all exceptions that this package raises deliberately."""


class InputError(SteerError, ValueError):
    """A prompt, option, vector or data file is invalid."""


class LimitError(InputError):
    """The input exceeds a documented limit, or needs more memory or disk space than is available."""


class ModelError(SteerError):
    """A model cannot be found, converted, loaded or run."""


class UnsupportedError(ModelError):
    """The model's architecture does not support the requested operation."""


class ClosedError(ModelError):
    """The model was used after `close`."""


def create_non_finite_error(quantity: str) -> InputError:
    return InputError(
        f"the model's {quantity} are not finite: the steering is too strong, or a weight is damaged"
    )
