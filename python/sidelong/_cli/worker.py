"""The main module of every process of `sidelong run`.

Lightning starts a worker by running the main module again, `spawn` imports it, and `fork` inherits it. So the line is
installed as this module loads.
"""

import fcntl
import json
import os
import sys
from collections import Counter
from importlib.metadata import entry_points
from multiprocessing.util import Finalize, register_after_fork
from tempfile import mkstemp

from sidelong._cli.run import COMMANDS, FOLDER_VARIABLE, MODEL_VARIABLE
from sidelong.compat import models

MODEL = os.environ[MODEL_VARIABLE]


def report_at_exit(calls: Counter[str]) -> None:
    """A forked process skips `atexit`, but runs the finalizers of `multiprocessing`, as any other does."""
    calls.clear()
    descriptor, _ = mkstemp(dir=os.environ[FOLDER_VARIABLE])
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    Finalize(None, lambda: os.write(descriptor, json.dumps(calls).encode()), exitpriority=0)


if __name__ == "__main__" and sys.path[0] == os.getcwd():
    del sys.path[0]  # `python -m` put it there, where a user's folder named `configs` would hide Protenix's

try:
    models.install(MODEL)
except RuntimeError as error:
    raise SystemExit(f"sidelong run: {error}") from None
register_after_fork(models.calls, report_at_exit)
report_at_exit(models.calls)

if __name__ == "__main__":
    (script,) = entry_points(group="console_scripts", name=COMMANDS[MODEL])
    sys.exit(script.load()(prog_name=script.name))
