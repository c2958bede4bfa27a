"""Which errors users can fix themselves, and how to state one in a line."""

from pathlib import Path
from traceback import walk_tb

from engine.errors import InputError
from engine.plugins import is_plugin_frame

MAX_MESSAGE_LENGTH = 500
# PyTorch raises a plain RuntimeError when its CPU allocator, cuBLAS or cuDNN runs out of memory.
OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "alloc_failed")


def is_user_error(error: BaseException) -> bool:
    """Whether one line serves the user better than a traceback: the cause is their input, machine or plug-in."""
    return isinstance(error, InputError | OSError) or is_out_of_memory(error) or bool(find_plugin_location(error))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` reports a failed allocation, on the CPU or on a GPU."""
    if isinstance(error, RuntimeError):
        return any(phrase in str(error).lower() for phrase in OUT_OF_MEMORY_PHRASES)
    return isinstance(error, MemoryError)


def format_error(error: BaseException) -> str:
    """`error` in one line, with the file that caused it."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if is_out_of_memory(error):
        return "out of memory: free some, or lower --clips, --horizon, --width or --image-size (in planning, --samples)"
    message = f"{type(error).__name__}: {' '.join(str(error).split())[:MAX_MESSAGE_LENGTH]}"
    location = find_plugin_location(error)
    return f"{location}: {message}" if location else message


def find_plugin_location(error: BaseException) -> str | None:
    """The innermost line of a plug-in in the traceback of `error`."""
    for frame, line_number in reversed(list(walk_tb(error.__traceback__))):
        if is_plugin_frame(frame):
            return f"{Path(frame.f_code.co_filename).name}, line {line_number}"
    return None
