"""The errors that a user can act on. The command prints them without a traceback of its own."""


class FedrobustError(Exception):
    """A run cannot start or go on, for a reason that the message names."""


class InputError(FedrobustError, ValueError):
    """A setting, file, model or aggregator is not usable as given."""


class DivergedError(FedrobustError):
    """Training gave NaN or infinite numbers, and kept doing so."""


class UnreadableError(InputError):
    """A file is not usable. The message names it."""


class WriteError(FedrobustError):
    """The disk is full, or refuses a file."""
