"""One environment's torch, and what importing it would load."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from shoal.diagnostics.doctor import components
from shoal.diagnostics.doctor.components import COMPONENTS, Component, Version, parse_version
from shoal.diagnostics.doctor.interpreter import Interpreter
from shoal.diagnostics.doctor.loader import Loader, Mapped, Refusal
from shoal.diagnostics.doctor.report import Row
from shoal.diagnostics.doctor.wheels import Wheel, Wheels
from shoal.system.cgroups import read

# Which wheels' libraries torch loads by path differs by release, so its own list is read.
_PRELOAD = re.compile(r'\(\s*"(\w+)",\s*"(lib[\w-]+\.so\.\*\[0-9\])"')


@dataclass(frozen=True)
class Use:
    """A component, as torch wants it and as it would get it."""

    component: Component
    wanted: Requirement | None
    recorded: list[Wheel]
    mapped: Mapped | None
    version: Version
    evidence: str

    def as_row(self) -> Row:
        wanted = str(self.wanted.specifier or "any") if self.wanted else ""
        show = str if len(self.recorded) > 1 else lambda wheel: wheel.version
        return Row(
            self.component.name,
            wanted.removeprefix("==").removesuffix(".*"),
            ", ".join(map(show, self.recorded)),
            components.show_version(self.version),
            self.evidence,
            str(self.mapped.path) if self.mapped else "",
            self.mapped.via if self.mapped else "",
        )


def find_torch(python: Interpreter) -> Path | None:
    """Its folder, or a module that Python would take for it."""
    for site in python.folders:
        if os.path.isfile(site / "torch/__init__.py"):
            return site / "torch"
        if os.path.isfile(site / "torch.py"):
            return site / "torch.py"
    return None


class Installation:
    def __init__(
        self,
        python: Interpreter,
        wheels: Wheels,
        folder: Path,
        environment: Mapping[str, str],
        root: Path,
    ) -> None:
        self.python, self.wheels, self.folder = python, wheels, folder
        self.environment, self.root = environment, root
        assignments = r"^(\w+)[^=\n]*= *['\"]([^'\"\n]*)"
        stated = dict(re.findall(assignments, read(folder / "version.py"), re.MULTILINE))
        self.version, self.cuda = stated.get("__version__", ""), stated.get("cuda", "")
        self.cuda_major = next(iter(parse_version(self.cuda)), None)
        self.stale_records = wheels.drop_others("torch", self.version)
        self.wheel = wheels.get("torch")
        self.wanted = wheels.required_by(self.wheel) if self.wheel else {}
        self.loader = Loader(python.program, environment, root)
        self.refusals = self._import()
        uses = map(self._find_use, COMPONENTS)
        self.uses = {use.component: use for use in uses if use.wanted or use.mapped}

    def _import(self) -> list[Refusal]:
        loader, first = self.loader, self.folder / "lib/libtorch_global_deps.so"
        before = len(loader.mapped)
        if os.path.exists(first):  # A torch that was built in place may have none.
            failed = loader.open(first, "torch", is_global=True)
            if failed:
                loader.forget(before)
            if failed or any(components.RUNTIME.is_file(each.path.name) for each in loader.mapped):
                self._preload()
        refusals = loader.open(first, "torch", is_global=True) if os.path.exists(first) else []
        modules = [self.folder / f"_C{suffix}" for suffix in self.python.suffixes]
        return refusals + loader.open(next(filter(os.path.exists, modules), modules[0]), "torch")

    def _preload(self) -> None:
        for name, pattern in _PRELOAD.findall(read(self.folder / "__init__.py")):
            places = (f"nvidia/{name}", f"nvidia/cu{self.cuda_major}", name)
            paths = (
                path
                for site in self.python.folders
                for place in places
                for path in (site / place / "lib").glob(pattern)
            )
            before = len(self.loader.mapped)
            if (path := next(paths, None)) and self.loader.open(path, "torch's preloading"):
                self.loader.forget(before)  # Torch hides this failure, and preloads no more.
                return

    def _find_use(self, component: Component) -> Use:
        wanted = next(
            (each for name, each in self.wanted.items() if component.is_wheel(name)), None
        )
        recorded = [wheel for wheel in self.wheels.all if component.is_wheel(wheel.name)]
        # Of two copies, the one that serves other libraries.
        served = [need for each in self.loader.mapped[::-1] for need in each.needs.values()]
        copies = (
            each
            for each in served + self.loader.mapped
            if component.is_file(each.path.name) or component.is_file(each.library.soname)
        )
        mapped = next(copies, None)
        version, evidence = self._find_version(component, mapped) if mapped else ((), "")
        return Use(component, wanted, recorded, mapped, version, evidence)

    def _find_version(self, component: Component, mapped: Mapped) -> tuple[Version, str]:
        if inside := components.version_inside(component, mapped.library):
            return inside, "contents"
        if len(named := components.version_in_name(mapped.library)) > 2:
            return named, "file name"
        for claim in self.wheels.claims_on(mapped.path):
            if component.is_wheel(claim.wheel.name) and self.wheels.holds(claim):
                return parse_version(claim.wheel.version), "record"
        return named, "soname"
