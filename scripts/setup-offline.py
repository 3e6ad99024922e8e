"""Makes an environment from this interpreter's packages and those in offline/wheels, with no pip and no network.

Usage: python3 scripts/setup-offline.py FOLDER
"""

import importlib.util
import site
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NEEDED = ("torch", "transformers", "accelerate", "peft", "pytest", "nanobind")


def main(home: Path) -> None:
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"{sys.executable} has no {', '.join(missing)}. Name an interpreter that has, as in PYTHON=python3.12."
        )
    venv.create(home, clear=True, symlinks=True)
    gathered = home / "gathered"
    for wheel in sorted((ROOT / "offline" / "wheels").glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(gathered)
    # The checkout comes first and the wheels last, so that they only fill the gaps among the host's own packages.
    of_host = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    lines = [str(ROOT / "python"), *(f"import site; site.addsitedir({each!r})" for each in of_host), str(gathered)]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home, "platbase": home}))
    (packages / "headrace.pth").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
