"""Users' own code, named in a recipe as `module:name`."""

import atexit
import gc
import importlib
import sys
from pathlib import Path
from typing import Any

from pipeline.errors import UserError


def import_named(reference: str, key: str) -> Any:
    """The module is looked for in the working directory too, as it would be under `python -m`."""
    atexit.unregister(gc.freeze)  # The command line skips the last collection, which may close this module's files.
    module_name, _, name = reference.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
        importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the user's module was found, and its own traceback says more than we can
        raise UserError(f"{key}: there is no module {module_name} in {here} or on Python's path.") from None
    if not hasattr(module, name):
        raise UserError(f"{key}: {module.__file__} has no {name}.")
    return getattr(module, name)
