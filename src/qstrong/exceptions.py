"""The errors that bad input raises. The command line reports these without a traceback; any other is a bug."""


class QStrongError(ValueError):
    """Base class of the errors that the caller can correct."""


class InvalidParameterError(QStrongError):
    """A parameter or a command-line option has an invalid value, or conflicts with another."""


class InvalidDataError(QStrongError):
    """Inputs or labels are malformed, ambiguous, above a stated limit, or do not match the model."""


class InputNotFoundError(QStrongError, FileNotFoundError):
    """A data source, model or certificates file does not exist."""


class UnsupportedModelError(QStrongError):
    """A model cannot be certified, clipped or used as a backbone, for example because it is not deterministic."""


class CorruptModelError(QStrongError):
    """A saved model or checkpoint is incomplete, fails its checksum, or has an unknown format."""


class OutputConflictError(QStrongError):
    """Writing would replace an input or another program's file, or another job holds the output's lock."""


class MissingDependencyError(QStrongError):
    """The operation needs an optional extra that is not installed."""


class UncertifiableRadiusWarning(UserWarning):
    """A target radius exceeds the maximum that the noise level, `n` and `alpha` can certify."""
