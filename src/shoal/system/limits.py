"""The file size limit (`ulimit -f`), which applies to shared memory too."""

import errno
import resource

from shoal._utils.formatting import describe_bytes
from shoal.errors import ConfigError


def check_segment_size(size: int) -> None:
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit != resource.RLIM_INFINITY and max(size, 1) > limit:
        raise ConfigError(
            f"This job needs {describe_bytes(size)} of shared memory in one piece, which "
            f"counts as a file, and {_describe_limit(limit)}."
        )


def explain_file_limit(error: BaseException) -> str | None:
    """The cause and the remedy, if `error` comes from this limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if getattr(error, "errno", None) != errno.EFBIG or limit == resource.RLIM_INFINITY:
        return None
    return f"File too large, as {_describe_limit(limit)}"


def _describe_limit(limit: int) -> str:
    return (
        f"`ulimit -f` limits a file to {describe_bytes(limit)}. Run `ulimit -f unlimited` before "
        "the job starts, or ask for a higher limit where a scheduler or container sets it"
    )
