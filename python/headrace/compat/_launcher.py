"""Handing over to `headrace launch`."""

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from headrace.errors import HeadraceError


def become_launcher(words: list[str]) -> NoReturn:
    program = shutil.which("headrace", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if program is None:
        raise HeadraceError("The headrace program is neither beside Python nor on PATH. Install headrace with pip.")
    sys.stdout.flush()
    os.execv(program, [program, "launch", *words])
