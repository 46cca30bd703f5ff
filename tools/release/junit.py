"""Reads JUnit's XML, as pytest, Surefire and `shoal selftest` write it."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from tools.release.git import Refused

LARGEST = 256 << 20
PASSED, FAILED = "passed", "failed"


class _WithoutEntities(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        raise ValueError("it has a DOCTYPE, which no test runner writes")


def read_outcomes(paths: Iterable[Path]) -> dict[str, set[str]]:
    """By test, all that happened to it. Further files may be reruns, or other tests."""
    outcomes: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        for case in _read_cases(path):
            name = "::".join(filter(None, (case.get("classname"), case.get("name"))))
            tags = {child.tag for child in case}
            found = outcomes[name]
            if tags & {"failure", "error", "flakyFailure", "flakyError"}:
                found.add(FAILED)
            if not tags & {"failure", "error", "skipped"}:
                found.add(PASSED)
    return dict(outcomes)


def _read_cases(path: Path) -> list[ElementTree.Element]:
    try:
        if path.stat().st_size > LARGEST:
            raise ValueError("it is over 256 MiB")
        root = ElementTree.parse(path, ElementTree.XMLParser(target=_WithoutEntities())).getroot()
    except (OSError, ValueError, LookupError, ElementTree.ParseError) as error:
        raise Refused(f"Cannot read {path} as JUnit's XML: {error}") from None
    if not (cases := list(root.iter("testcase"))):
        raise Refused(f"{path} has no test in it, so it shows nothing. Run the tests again.")
    return cases
