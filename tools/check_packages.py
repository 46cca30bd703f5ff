"""Installs the wheel, the sdist and the last commit outside the checkout, and uses each.

It runs from the checkout's root, after `make dist`. Its argument is the version of torch.
"""

import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"


def check_contents(wheel: Path) -> None:
    """It must have the package's tracked files, with its types, the native core, and no more."""
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd="src", text=True)
    tracked = set(listed.split("\0")[:-1]) | {"shoal/py.typed"}
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    records = {name for name in names if ".dist-info/" in name}
    cores = {name for name in names if name.startswith("shoal/_native.") and name.endswith(".so")}
    if differing := (names - records - cores) ^ tracked:
        sys.exit(f"These are in only one of {wheel.name} and git: {', '.join(sorted(differing))}")
    if len(cores) != 1 or not any(name.endswith("/LICENSE") for name in records):
        sys.exit(f"{wheel.name} must have one native core, and the licence.")


def main(torch: str) -> None:
    (wheel,), (sdist,) = (Path("dist").resolve().glob(kind) for kind in ("*.whl", "*.tar.gz"))
    check_contents(wheel)
    sources = {
        "wheel": wheel.as_uri(),
        "sdist": sdist.as_uri(),
        "git": f"git+{Path.cwd().as_uri()}",
    }
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        venv.create(f"{folder}/env", with_pip=True)

        def run(program: str, *arguments: str) -> None:
            command = [f"{folder}/env/bin/{program}", *arguments]
            subprocess.run(command, cwd=folder, env=environment, check=True, timeout=1800)

        install = ("pip", "install", "--quiet", "--disable-pip-version-check", f"torch=={torch}")
        for name, source in sources.items():
            run(*install, source)
            run("shoal", "selftest")  # The first time, with no extra installed.
            run(*install, "shoal[train]")  # Shoal itself stays as it is.
            small = ["--steps", "2", "--batch-size", "2", "--seq-len", "32", "--eval-samples", "2"]
            run("shoal", "train", "--model", MODEL, "-n", "2", "--output", name, *small)
            run("pip", "uninstall", "--quiet", "--yes", "shoal")
    print(f"Shoal installs, passes its self-test and trains from: {', '.join(sources)}.")


if __name__ == "__main__":
    main(sys.argv[1])
