"""A wait that polls, so that Ctrl-C can interrupt it."""

import time
from collections.abc import Callable

from shoal._utils.logs import log


def wait_for(condition: Callable[[], bool], timeout: float, message: str = "") -> bool:
    """Returns False after `timeout` seconds. It logs `message` once if the wait is long."""
    start = time.monotonic()
    while not condition():
        if (elapsed := time.monotonic() - start) > timeout:
            return False
        if message and elapsed > 10:
            log.warning(message)
            message = ""
        time.sleep(0.05)
    return True
