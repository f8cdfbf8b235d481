"""Any exception -> the error of a result."""

import errno
import traceback
from collections.abc import Iterator

from gates.common.errors import InputError, ServerError
from gates.common.passwords import masked
from gates.results.result import Error

# Libraries written in C++ and Rust give only these words, in exceptions of many types.
NO_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed")
NO_SPACE = ("no space left on device", "disk quota exceeded")

MEMORY_REMEDY = (
    "Lower generation.batch_size or generation.max_new_tokens, use shorter prompts or a smaller model, "
    "or put one side on another device with policy.device."
)
SPACE_REMEDY = (
    "Free some space, or move the results with hydra.run.dir (hydra.sweep.dir in a sweep), "
    "the cache with GATES_CACHE_DIR, and downloads with HF_HOME."
)


def fault(message: str) -> Error:
    return {"kind": "fault", "message": message}


def describe(exception: BaseException) -> Error:
    error = _describe(exception)
    error["message"] = masked(error["message"])
    if "traceback" in error:
        error["traceback"] = masked(error["traceback"])
    return error


def _describe(exception: BaseException) -> Error:
    if isinstance(exception, KeyboardInterrupt):
        return fault(f"Stopped by {exception or 'SIGINT'} before it finished.")
    if isinstance(exception, ServerError):
        return fault(str(exception))  # it may quote the server, whose memory and disk are not ours
    for cause in _chain(exception):
        words = str(cause).lower()
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            where = f" at {cause.filename}" if cause.filename else ""
            return fault(f"The disk is full{where}. {SPACE_REMEDY}")
        if isinstance(cause, InputError):
            continue  # its message may quote a prompt
        if any(phrase in words for phrase in NO_SPACE):
            return fault(f"The disk is full. {SPACE_REMEDY}")
        if type(cause) is MemoryError and "GiB" in str(cause):
            return fault(f"Out of memory. {cause}")  # the estimate made before loading, with its own remedy
        if isinstance(cause, MemoryError) or any(phrase in words for phrase in NO_MEMORY):
            detail = ". ".join(str(cause).partition("\n")[0].split(". ")[:2]).rstrip(".")
            return fault(f"Out of memory{f' ({detail})' if detail else ''}. {MEMORY_REMEDY}")
    if isinstance(exception, InputError):
        return {"kind": "input", "message": str(exception)}
    error = fault(f"Crashed with {type(exception).__name__}: {exception}")
    error["traceback"] = "".join(traceback.format_exception(exception))
    return error


def _chain(exception: BaseException | None) -> Iterator[BaseException]:
    while exception is not None:
        yield exception
        exception = exception.__cause__
