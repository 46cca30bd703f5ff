"""Tries each of Shoal's fast paths, as a container's rules can forbid what the kernel offers."""

import ctypes
import json
import os
import signal

from shoal.diagnostics.doctor.report import Finding


def try_fast_paths() -> tuple[dict[str, str], list[Finding]]:
    """In a child, since the native core needs system libraries that may be the broken ones."""
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(theirs, json.dumps(_try_in_child()).encode())
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours, "rb") as pipe:
        said = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    found = json.loads(said) if said else signal.strsignal(-code or signal.SIGABRT)
    if isinstance(found, dict):
        return found, []
    message = f"Shoal's native core cannot run here: {found}. Mend any other fault first."
    fix = "pip install --force-reinstall --no-deps .  # in Shoal's folder, on this host"
    return {"shared memory": "no"}, [Finding("fault", "native-core", message, fix)]


def _try_in_child() -> dict[str, str] | str:
    try:
        from shoal import _native

        segment = _native.Segment(_native.Segment.create(_native.HUGE_PAGE))
        has_huge_pages = segment.commit_huge_page(0)
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    copied_twice = (
        "no, so large messages are copied twice (allow ptrace: kernel.yama.ptrace_scope=0)"
    )
    return {
        "shared memory": "yes",
        "vector kernels": _native.instruction_sets()[0],
        "huge pages": "yes" if has_huge_pages else "no (they need Linux 6.1, and free memory)",
        "direct reads of peers": "yes" if _can_read_parent() else copied_twice,
    }


def _can_read_parent() -> bool:
    """What forbids this also stands between two ranks."""
    word = ctypes.c_long()
    ours, theirs = ((ctypes.c_size_t * 2)(at, 8) for at in (ctypes.addressof(word), id(None)))
    one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return bool(ctypes.CDLL(None).process_vm_readv(os.getppid(), ours, one, theirs, one, flags) > 0)
