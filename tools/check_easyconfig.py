"""Has EasyBuild's own parser and style check read the easyconfig. It needs no modules tool."""

import sys
from pathlib import Path

from easybuild.framework.easyconfig.easyconfig import EasyConfig, robot_find_easyconfig
from easybuild.framework.easyconfig.style import cmdline_easyconfigs_style_check
from easybuild.tools.module_naming_scheme.utilities import det_full_ec_version
from easybuild.tools.options import set_up_configuration


def main() -> None:
    (path,) = map(str, Path("easybuild").glob("*.eb"))
    options = [
        "--fetch",  # It has EasyBuild do without a modules tool. Nothing is fetched.
        "--module-syntax=Tcl",
        "--allow-use-as-root-and-accept-consequences",
    ]
    set_up_configuration([*options, f"--robot={sys.prefix}/easybuild/easyconfigs"], silent=True)
    parsed = EasyConfig(path, validate=True)
    unknown = [
        each["name"]
        for each in parsed.dependencies()
        if not robot_find_easyconfig(each["name"], det_full_ec_version(each))
    ]
    # EasyBuild ships no easyconfig for so new a torch, so that one is the site's own.
    if set(unknown) - {"PyTorch"}:
        sys.exit(f"EasyBuild has no easyconfig for these, as versions.toml has them: {unknown}")
    sys.exit(not cmdline_easyconfigs_style_check([path]))


if __name__ == "__main__":
    main()
