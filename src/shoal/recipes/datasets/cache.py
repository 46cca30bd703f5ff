"""The folder in which tokenised data is kept between runs.

Each entry is a folder that is named by a digest of all that decides its contents. Its manifest is
written last, once all else is on the disk, so an entry without one is never read.
"""

import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

import shoal
from shoal._utils.logs import log
from shoal.checkpoint.format.commit import make_root
from shoal.checkpoint.format.lease import Lease, LeaseHeld
from shoal.errors import ConfigError
from shoal.system import platform

UNUSED_DAYS = 30
_MANIFEST = "manifest.json"
_NAME = re.compile("shoal-[a-z]+-[0-9a-f]{32}")


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None unless the entry is whole."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        manifest: dict[str, Any] = json.loads((folder / _MANIFEST).read_text())
        if all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items()):
            return manifest
    return None


def default_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shoal")
    with suppress(OSError):
        home.mkdir(0o700, parents=True, exist_ok=True)
    if os.access(home, os.W_OK):
        return home
    # A container may have no home. Anyone can make a folder of this name, so it must be ours.
    spare = Path(tempfile.gettempdir(), f"shoal-cache-{os.getuid()}")
    with suppress(OSError):
        spare.mkdir(0o700, exist_ok=True)
        if spare.lstat().st_uid == os.getuid():
            return spare
    return home


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        # A release is any commit, so the version alone would not tell the code apart.
        code = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        self._code = [shoal.__version__, xxhash.xxh3_64_hexdigest(b"".join(code))]
        self._remove_unused()

    def locate(self, kind: str, key: object) -> Path:
        digest = xxhash.xxh3_128_hexdigest(json.dumps([self._code, key]).encode())
        return self.root / f"shoal-{kind}-{digest}"

    def fill(self, folder: Path, write: Callable[[Path], dict[str, Any]]) -> Path:
        """`write` makes the files if no other run has, and returns what the manifest is to hold."""
        has_waited = False
        while not read_manifest(folder):
            try:
                self._write_under_lease(folder, write)
            except LeaseHeld as holder:
                if not has_waited:
                    log.warning(f"Waiting for {holder}, which is preparing the same data.")
                has_waited = True
                time.sleep(0.5)
            except OSError as error:
                raise ConfigError(
                    f"Cannot keep the tokenised data in {self.root}: {error.strerror}. It takes 4 "
                    "bytes for each token. Free some space, or give another folder as --cache."
                ) from None
        with suppress(OSError):
            os.utime(folder / _MANIFEST)
        return folder

    def _write_under_lease(self, folder: Path, write: Callable[[Path], dict[str, Any]]) -> None:
        make_root(self.root)
        folder.mkdir(0o700, exist_ok=True)  # Tokens are as private as their text.
        lease = Lease(folder, []).take()
        try:
            if not read_manifest(folder):
                (folder / _MANIFEST).unlink(missing_ok=True)
                _commit(folder, write(folder))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            lease.release()

    def _remove_unused(self) -> None:
        """And what killed runs have left."""
        for folder in filter(lambda path: _NAME.fullmatch(path.name), self.root.glob("*")):
            with suppress(OSError, LeaseHeld):
                if (manifest := folder / _MANIFEST).exists():
                    if time.time() - manifest.stat().st_mtime > UNUSED_DAYS * 86400:
                        shutil.rmtree(folder)
                elif any(folder.glob("*.bin")):
                    lease = Lease(folder, []).take()
                    if not manifest.exists():
                        shutil.rmtree(folder)
                    lease.release()


def _commit(folder: Path, manifest: dict[str, Any]) -> None:
    files = sorted(folder.glob("*.bin"))
    draft = folder / "manifest.draft"
    draft.write_text(json.dumps(manifest | {"sizes": {f.name: f.stat().st_size for f in files}}))
    for path in (*files, draft):
        with path.open("rb") as file:
            platform.sync(file.fileno())
    draft.replace(folder / _MANIFEST)
