"""A worker for the tests: `guarded_worker.py KIND NETWORK ABI IMPORTS SCRIPT...` runs each script in a guarded fork."""

import importlib
import os
import sys
import tempfile
import traceback

from oomcheck.guard import Guard, landlock

kind, network, abi, imports, *scripts = sys.argv[1:]
if abi:
    landlock.abi = lambda: int(abi)
if sabotage := os.environ.get("SABOTAGE"):  # code that breaks a part of the guard
    exec(sabotage, {"tempfile": tempfile, **vars(sys.modules["oomcheck.guard"])})
guard = Guard(None if kind == "none" else kind, network=network == "network")
for name in imports.split():
    importlib.import_module(name)
status = 0
for script in scripts:
    if not (child := os.fork()):
        try:
            guard.enter()
            exec(compile(script, "script", "exec"), globals())
        except BaseException:
            traceback.print_exc()
            status = 1
        sys.stdout.flush()
        os._exit(status)
    status |= os.waitpid(child, 0)[1]
    guard.reset()
guard.close()
sys.exit(bool(status))
