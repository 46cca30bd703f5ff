import argparse
import sys
from pathlib import Path

from tools.release import gate, git, notes, picking, tracker
from tools.release.rules import ALLOWED


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.release")
    commands = parser.add_subparsers(dest="command", required=True)
    pick = commands.add_parser("pick", help="prepare a cherry-pick on a branch of its own")
    pick.add_argument("commit")
    pick.add_argument("--to", required=True, metavar="release/X.Y")
    pick.add_argument("--reason", required=True, choices=[*ALLOWED[1], "other"])
    pick.add_argument("--dispensation", default="", help="who has allowed an exception, and why")
    status = commands.add_parser("status", help="print the tracker of each release")
    status.add_argument("releases", nargs="*", metavar="release/X.Y")
    check = commands.add_parser("check", help="say whether a branch may be merged")
    check.add_argument("--base", required=True, help="what it is to be merged into")
    check.add_argument("--head", default="HEAD")
    check.add_argument("--author", required=True, help="whose own approval does not count")
    check.add_argument("--approved-by", nargs="*", default=[], action="extend", metavar="LOGIN")
    for name in ("--results", "--base-results"):
        check.add_argument(
            name, required=True, nargs="+", action="extend", type=Path, metavar="XML"
        )
    commands.add_parser("notes", help="write release notes").add_argument("range", metavar="A..B")
    return parser.parse_args()


def _run(options: argparse.Namespace) -> int:
    if options.command == "pick":
        dispensation = " ".join(options.dispensation.split())
        branch = picking.pick(options.commit, options.to, options.reason, dispensation)
        print(f"Made {branch}. Push it, and ask for it to be merged into {options.to}.")
    elif options.command == "status":
        releases = options.releases or tracker.find_releases()
        print("\n\n".join(map(tracker.describe, releases)) or "There is no release branch.")
    elif options.command == "notes":
        print(notes.write_notes(options.range))
    else:
        approved, approvals = gate.check_approvals(
            options.base, options.head, options.author, options.approved_by
        )
        passes, tests = gate.check_tests(options.results, options.base_results)
        print(
            "# " + ("READY" if approved and passes else "BLOCKED"),
            "",
            *approvals,
            "",
            *tests,
            sep="\n",
        )
        return int(not (approved and passes))
    return 0


try:
    sys.exit(_run(_parse()))
except git.Refused as refusal:
    sys.exit(str(refusal))
