"""An environment's installed torch, and the libraries that `import torch` would load."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from shoal._utils.kernel_files import read
from shoal.diagnostics.doctor import components
from shoal.diagnostics.doctor.components import COMPONENTS, Component, Version, parse_version
from shoal.diagnostics.doctor.interpreter import Interpreter
from shoal.diagnostics.doctor.loader import LinkError, Loader, SharedObject
from shoal.diagnostics.doctor.report import LibraryRow
from shoal.diagnostics.doctor.wheels import Wheel, Wheels
from shoal.system import platform

# An entry of the list of libraries that torch preloads by path. The list differs by release.
HAS_ELF = platform.NAME == "linux"  # Otherwise the libraries are not inspected.
_PRELOAD = re.compile(r'\(\s*"(\w+)",\s*"(lib[\w-]+\.so\.\*\[0-9\])"')


@dataclass(frozen=True)
class Dependency:
    """A component: what torch requires, what is installed, and what would be loaded."""

    component: Component
    wanted: Requirement | None
    recorded: list[Wheel]
    loaded: SharedObject | None
    version: Version
    evidence: str

    def as_row(self) -> LibraryRow:
        wanted = str(self.wanted.specifier or "any") if self.wanted else ""
        show = str if len(self.recorded) > 1 else lambda wheel: wheel.version
        return LibraryRow(
            self.component.name,
            wanted.removeprefix("==").removesuffix(".*"),
            ", ".join(map(show, self.recorded)),
            components.format_version(self.version),
            self.evidence,
            str(self.loaded.path) if self.loaded else "",
            self.loaded.via if self.loaded else "",
        )


def find_torch(python: Interpreter) -> Path | None:
    """Torch's folder, or a torch.py that shadows it."""
    for site in python.sys_path:
        if os.path.isfile(site / "torch/__init__.py"):
            return site / "torch"
        if os.path.isfile(site / "torch.py"):
            return site / "torch.py"
    return None


@dataclass
class Installation:
    python: Interpreter
    wheels: Wheels
    folder: Path
    environment: Mapping[str, str]
    root: Path

    def __post_init__(self) -> None:
        assignments = r"^(\w+)[^=\n]*= *['\"]([^'\"\n]*)"
        stated = dict(re.findall(assignments, read(self.folder / "version.py"), re.MULTILINE))
        self.version, self.cuda = stated.get("__version__", ""), stated.get("cuda", "")
        self.cuda_major = next(iter(parse_version(self.cuda)), None)
        self.stale_records = self.wheels.drop_stale("torch", self.version)
        self.wheel = self.wheels.get("torch")
        self.wanted = self.wheels.required_by(self.wheel) if self.wheel else {}
        self.link_errors: list[LinkError] = []
        self.dependencies: dict[Component, Dependency] = {}
        if HAS_ELF:
            self._inspect_libraries()

    def _inspect_libraries(self) -> None:
        self.loader = Loader(self.python.program, self.environment, self.root)
        self.link_errors = self._simulate_import()
        found = map(self._find_dependency, COMPONENTS)
        self.dependencies = {each.component: each for each in found if each.wanted or each.loaded}

    def _simulate_import(self) -> list[LinkError]:
        loader, global_deps = self.loader, self.folder / "lib/libtorch_global_deps.so"
        errors, before = [], len(loader.loaded)
        if os.path.exists(global_deps):  # A torch that was built in place may have none.
            if failed := loader.dlopen(global_deps, "torch", is_global=True):
                loader.unload_from(before)
            if failed or any(components.RUNTIME.is_file(each.path.name) for each in loader.loaded):
                self._preload()
            errors = loader.dlopen(global_deps, "torch", is_global=True)
        modules = [self.folder / f"_C{suffix}" for suffix in self.python.suffixes]
        return errors + loader.dlopen(next(filter(os.path.exists, modules), modules[0]), "torch")

    def _preload(self) -> None:
        for name, pattern in _PRELOAD.findall(read(self.folder / "__init__.py")):
            packages = (f"nvidia/{name}", f"nvidia/cu{self.cuda_major}", name)
            folders = (site / each / "lib" for site in self.python.sys_path for each in packages)
            path = next((path for folder in folders for path in folder.glob(pattern)), None)
            before = len(self.loader.loaded)
            if path and self.loader.dlopen(path, "torch's preloading"):
                self.loader.unload_from(before)  # Torch ignores the error, and stops preloading.
                return

    def _find_dependency(self, component: Component) -> Dependency:
        wanted = next((self.wanted[name] for name in self.wanted if component.is_wheel(name)), None)
        recorded = [wheel for wheel in self.wheels.all if component.is_wheel(wheel.name)]
        # If two copies are loaded, prefer the one that other libraries link to.
        linked = [need for each in self.loader.loaded[::-1] for need in each.needs.values()]
        for copy in linked + self.loader.loaded:
            if component.is_file(copy.path.name) or component.is_file(copy.library.soname):
                version, evidence = self._find_version(component, copy)
                return Dependency(component, wanted, recorded, copy, version, evidence)
        return Dependency(component, wanted, recorded, None, (), "")

    def _find_version(self, component: Component, loaded: SharedObject) -> tuple[Version, str]:
        if inside := components.version_in_contents(component, loaded.library):
            return inside, "contents"
        if len(named := components.version_in_name(loaded.library)) > 2:
            return named, "file name"
        for entry in self.wheels.entries_for(loaded.path):
            if component.is_wheel(entry.wheel.name) and self.wheels.is_intact(entry):
                return parse_version(entry.wheel.version), "record"
        return named, "soname"
