"""The exceptions of distmarkov, and the formatting of their messages."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from itertools import islice
from numbers import Integral

# One slash is enough, since pathlib collapses the two of a URL. A password may itself contain slashes.
_URL_USER_INFO = re.compile(r"(?<=\w):(/{1,2})(?:[^/\s]*:\S*|[^/\s]+)@")
_URL_QUERY = re.compile(r"(\w:/\S*?\?)[^\s=]*=[^\s'\"]*")


def redact_secrets(text: str) -> str:
    """Mask the user name, the password and the query of every URL in `text`.

    >>> redact_secrets("s3://key:pass/word@bucket/a.xtc?signature=abc")
    's3://***@bucket/a.xtc?***'
    """
    return _URL_QUERY.sub(r"\1***", _URL_USER_INFO.sub(r":\1***@", text))


def escape_surrogates(text: str) -> str:
    r"""Return `text` with the undecodable bytes of file names as escapes, so that it can be encoded as UTF-8.

    >>> escape_surrogates("caf\udce9.xtc")
    'caf\\xe9.xtc'
    """
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def format_value(value: object) -> str:
    """Format a user's value for a message. A container is named by its type, since it may hold credentials.

    >>> format_value("5 ns"), format_value({"password": "abc"})
    ("'5 ns'", 'a table')
    """
    return "a table" if isinstance(value, Mapping) else "a list" if isinstance(value, list) else repr(value)


class DistmarkovError(Exception):
    """Report invalid input or a condition that the user can correct.

    This is the base of all exceptions of distmarkov. Credentials in URLs are masked in the message.
    """

    def __init__(self, message: str, *details: str) -> None:
        super().__init__(redact_secrets(message), *details)


class DamagedStoreError(DistmarkovError):
    """Report that a file of a store is missing, truncated or corrupt."""


class CommitConflictError(DistmarkovError):
    """Report that another run committed to the same store first."""


class TooLargeError(DistmarkovError):
    """Report that a job exceeds a documented limit or the memory of the workers."""


class WorkerLostError(DistmarkovError):
    """Report that workers or the scheduler terminated, failed to start or became unreachable."""


def require_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int. Raise unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise DistmarkovError(f"{name} is {format_value(value)}; expected a whole number of {minimum} or more.")
    return int(value)


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value`. Raise unless it is in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise DistmarkovError(f"Unknown {name} {format_value(value)}. {format_suggestion(str(value), choices)}")
    return value


def format_suggestion(value: str, choices: Collection[str]) -> str:
    """Format a message that suggests the choice closest to a misspelt `value`, or lists the `choices`."""
    if matches := get_close_matches(value, list(choices), n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"Expected one of: {format_items(choices, 20)}."


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`.

    >>> format_count(1, "file"), format_count(1200, "trajectory")
    ('1 file', '1,200 trajectories')
    """
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def format_items(items: Collection[object], max_items: int = 8) -> str:
    """Format the first `max_items` of `items`, followed by the number of omitted items."""
    text = ", ".join(map(str, islice(items, max_items)))
    return text if len(items) <= max_items else f"{text} and {len(items) - max_items:,} more"
