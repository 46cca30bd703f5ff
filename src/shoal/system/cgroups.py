"""Finds the control groups that limit this process, in either version of Linux's interface."""

from pathlib import Path, PurePosixPath


def limiting_folders(controller: str, root: Path) -> list[Path]:
    """The folders of this process's group and of its ancestors, since each one's limit applies."""
    folders = []
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        # A container sees its own group at the top of the mount, whatever its name is.
        group = PurePosixPath(name.lstrip("/"))
        folders += [mount / path for path in (group, *group.parents) if ".." not in path.parts]
    return [folder for folder in folders if folder.is_dir()]


def read(path: Path) -> str:
    """A file's text, which is empty if it cannot be read, as when this kernel has no such file."""
    try:
        return path.read_text("utf-8", "replace").strip()
    except OSError:
        return ""
