"""The cgroups (v1 or v2) that limit this process."""

from pathlib import Path, PurePosixPath

from shoal._utils.kernel_files import read


def limiting_folders(controller: str, root: Path) -> list[Path]:
    """The folders of this process's cgroup and its ancestors, since all their limits apply."""
    folders = []
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        # A container sees its own cgroup at the top of the mount, whatever its name is.
        group = PurePosixPath(name.lstrip("/"))
        folders += [mount / path for path in (group, *group.parents) if ".." not in path.parts]
    return [folder for folder in folders if folder.is_dir()]
