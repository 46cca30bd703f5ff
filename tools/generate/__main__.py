import argparse
import sys
from pathlib import Path

from tools.generate.files import find_changes
from tools.generate.versions import Invalid


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.generate")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if stale")
    options = parser.parse_args()
    try:
        changes = find_changes(Path())
    except Invalid as error:
        sys.exit(str(error))
    if options.check and changes:
        sys.exit(f"Run `make generate`. These are stale: {', '.join(map(str, changes))}")
    for path, text in changes.items():
        if text is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        print("Removed" if text is None else "Wrote", path)


main()
