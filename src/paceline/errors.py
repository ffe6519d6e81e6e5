"""Errors that a user can act on. Each message is one line that names the cause and the remedy."""


class PacelineError(Exception):
    """The base of every error that Paceline raises on purpose."""


class OptionError(PacelineError, ValueError):
    """An option, a sampling setting or a prompt is not acceptable. `field` names it."""

    field: str | None

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(OptionError):
    """A prompt is longer than the context, or than the KV cache can hold."""


class ModelError(PacelineError):
    """A model cannot be found, read or run."""


class EncoderModelError(ModelError):
    """A model is for embedding or reranking, so the engine cannot run it."""


class FileError(PacelineError):
    """An input or output file cannot be used."""


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, or else its type, to quote in a one-line message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
