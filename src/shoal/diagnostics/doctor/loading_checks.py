"""Would torch, and the extensions built on it, load?"""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shoal._utils.formatting import describe_names
from shoal.diagnostics.doctor import components, fixes
from shoal.diagnostics.doctor.components import CUDNN, NVSHMEM, Component, Version, show_version
from shoal.diagnostics.doctor.elf import Library, Unreadable
from shoal.diagnostics.doctor.installation import Installation, Use
from shoal.diagnostics.doctor.loader import Mapped, Refusal
from shoal.diagnostics.doctor.report import Finding
from shoal.diagnostics.doctor.wheels import Wheel

_TORCH_SYMBOL = re.compile(r"_Z[A-Z]*(3c10|2at|5torch|4c10d)|aoti_torch_")
# NVSHMEM's device half is linked into each user, and keeps its version in this variable.
_NVSHMEM_DEVICE_VERSION = "_ZL27nvshmemi_device_lib_version"
# Its queue pairs were laid out anew here: https://github.com/deepseek-ai/DeepEP/pull/696
_NVSHMEM_NEW_LAYOUT = (3, 5, 19)


def check_import(torch: Installation) -> Iterator[Finding]:
    for refusal in torch.loader.ignored:
        message = f"{refusal.name} is to be preloaded, but {(*refusal.details, 'is not there')[0]}."
        yield Finding(
            "warning", "preload", message, fixes.without(torch, "LD_PRELOAD", Path(refusal.name))
        )
    told: set[object] = set()
    for refusal in torch.refusals:
        if refusal.kind == "symbols":
            for finding in _explain_symbols(torch, refusal):
                if finding.fix not in told:
                    told.add(finding.fix)
                    yield finding
        elif (refusal.kind, refusal.path or refusal.name) not in told:
            told.add((refusal.kind, refusal.path or refusal.name))
            yield _explain_file(torch, refusal)


def check_cudnn_parts(torch: Installation) -> Iterator[Finding]:
    """cuDNN loads its parts at first use, and may then get those of another copy."""
    if not (use := torch.uses.get(CUDNN)) or not (main := use.mapped):
        return
    for path in sorted(
        main.path.parent.glob(f"libcudnn_*.so.{main.library.soname.rpartition('.')[2]}")
    ):
        part = torch.loader.find(path.name, main)
        if isinstance(part, Refusal) and part.kind == "unreadable":
            yield _explain_file(torch, part)
        elif isinstance(part, Mapped) and not part.path.samefile(path):
            message = (
                f"{main.path} would load its part {part.path}, of another copy, by {part.via}."
            )
            yield Finding(
                "warning",
                "mixed-cudnn",
                message,
                fixes.for_library(torch, main.path.name, part.path, part.via),
            )
            return


def check_extensions(torch: Installation) -> Iterator[Finding]:
    """Of torch's own libraries, and the other wheels' that link to torch or NVSHMEM."""
    told: set[tuple[Wheel, str]] = set()
    for path, (claim, *_) in torch.wheels.claims.items():
        if claim.wheel.name.startswith("nvidia-"):
            continue
        with suppress(Unreadable):
            library = Library(path)
            findings = [*_check_nvshmem(torch, claim.wheel, library)]
            if claim.wheel.name != "torch" and not torch.refusals:
                findings += _check_extension(torch, claim.wheel, library)
            yield from (each for each in findings if (claim.wheel, each.code) not in told)
            told |= {(claim.wheel, each.code) for each in findings}


def describe_use(torch: Installation, use: Use) -> str:
    assert use.mapped
    cuda = components.cuda_of(use.component, use.mapped.library)
    build = f" for CUDA {cuda}" if cuda and cuda != torch.cuda_major else ""
    name = f"{use.component.name} {show_version(use.version)}".strip()
    return f"{use.mapped.path} ({name}{build}, found by {use.mapped.via})"


def _explain_file(torch: Installation, refusal: Refusal) -> Finding:
    assert refusal.asker
    fix = fixes.for_library(torch, refusal.name, refusal.path, refusal.via)
    asker = refusal.asker.path.name
    file = os.path.normpath(refusal.path or "") + f" (found by {refusal.via})" * (
        "/" not in refusal.name
    )
    if refusal.kind == "unreadable":
        return Finding("fault", "unreadable-library", f"{file} {refusal.details[0]}.", fix)
    if refusal.kind == "version":
        message = f"{asker} needs {refusal.details[0]}, and {file} is too old to have it."
        return Finding("fault", "missing-symbol", message, fix)
    message = f"{asker} needs {refusal.name}, which the loader would not find."
    if "/" in refusal.name:
        message = f"There is no {refusal.name}: this torch is incomplete, or for another Python."
    return Finding("fault", "missing-library", message, fix)


def _explain_symbols(torch: Installation, refusal: Refusal) -> Iterator[Finding]:
    asker = refusal.asker
    assert asker
    groups: dict[Component | None, list[str]] = defaultdict(list)
    for symbol in refusal.details:
        groups[components.component_of_symbol(symbol)].append(symbol)
    for component, symbols in groups.items():
        use = torch.uses.get(component) if component else None
        message = f"{asker.path.name} needs {describe_names(symbols)}, which"
        if use and use.mapped:
            message, culprit = f"{message} {describe_use(torch, use)} lacks.", use.mapped
        else:
            strays = [each for each in asker.with_needs() if each.via.startswith("LD_")]
            culprit = strays[0] if strays else asker
            message += " none of its libraries has."
            message += f" {culprit.path} comes from {culprit.via}." if strays else ""
        fix = fixes.for_library(
            torch, culprit.library.soname or culprit.path.name, culprit.path, culprit.via
        )
        yield Finding("fault", "missing-symbol", message, fix)


def _check_extension(torch: Installation, wheel: Wheel, library: Library) -> Iterator[Finding]:
    if not any(name.startswith(("libtorch", "libc10")) for name in library.needed):
        return
    what, fix = f"{library.path.name}, of {wheel},", fixes.for_rebuilding(torch, wheel)
    runtimes = [name for name in library.needed if components.RUNTIME.is_file(name)]
    if runtimes and not runtimes[0].partition(".so.")[2].startswith(str(torch.cuda_major)):
        build = f"for CUDA {torch.cuda}" if torch.cuda else "without CUDA"
        message = f"{what} needs {runtimes[0]}, and torch was built {build}."
        yield Finding("warning", "mixed-cuda", message, fix)
    before = len(torch.loader.mapped)
    refusals = torch.loader.open(library.path, wheel.name)
    torch.loader.forget(before)
    # Whatever else it misses, its package may load first.
    symbols = [name for each in refusals if each.kind == "symbols" for name in each.details]
    if missed := list(filter(_TORCH_SYMBOL.match, symbols)):
        message = (
            f"{what} was built for another torch than {torch.version}, which lacks "
            f"{describe_names(missed, 1)}."
        )
        yield Finding("fault", "extension", message, fix)


def _check_nvshmem(torch: Installation, wheel: Wheel, library: Library) -> Iterator[Finding]:
    if not (name := next(filter(NVSHMEM.is_file, library.needed), None)):
        return
    host = torch.loader.find(name, Mapped(library, "", None, set()))
    variable = library.definition(_NVSHMEM_DEVICE_VERSION)
    if isinstance(host, Refusal) or len(variable) != 12:
        return
    built: Version = struct.unpack("<3i", variable)
    if not (found := components.version_inside(NVSHMEM, host.library)):
        return
    message = (
        f"{library.path.name}, of {wheel}, has the device code of NVSHMEM {show_version(built)}, "
        f"and the host library {host.path} is {show_version(found)}."
    )
    if wheel.name == "torch":
        fix = fixes.for_library(torch, name, host.path, host.via)
    else:
        pin = f"{NVSHMEM.wheel}-cu{torch.cuda_major}=={show_version(built)}"
        fix = f"{fixes.for_rebuilding(torch, wheel)}  # or pin {pin}"
    if built[0] != found[0] or built[:2] > found[:2]:
        rule = (
            "NVSHMEM refuses to start with an older host library, or one of another major version."
        )
        yield Finding("fault", "nvshmem", f"{message} {rule}", fix)
    elif built < _NVSHMEM_NEW_LAYOUT <= found:
        rule = (
            f"An internal layout changed in {show_version(_NVSHMEM_NEW_LAYOUT)}, which breaks code "
            "that reads it."
        )
        yield Finding(
            "warning" if wheel.name == "torch" else "fault", "nvshmem", f"{message} {rule}", fix
        )
