import io
import warnings
from contextlib import redirect_stderr

from shoal._utils.logs import log, log_to_stderr
from tests.support import ranks


def test_a_command_logs_to_whatever_stderr_is_at_the_time():
    def run(rank):
        log_to_stderr()
        warnings.simplefilter("always")
        with redirect_stderr(io.StringIO()) as said:
            log.error("100% lost")
            warnings.warn("50% slower", stacklevel=1)
        return said.getvalue()

    assert ranks.run(run, 1) == ["shoal: 100% lost\nshoal: warning: 50% slower\n"]
