"""Optional dependencies, and how to get one that is missing."""

import importlib
import shlex
import sys


def require(extra: str, *modules: str) -> None:
    """Import `modules`, which `extra` of pyproject.toml provides, or say how to install them."""
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if error.name not in (module, module.partition(".")[0]):
                raise  # it is there, but broken
            raise ModuleNotFoundError(
                f"steelkit needs {module} for this; add it with: {pip_line(extra)}", name=module
            ) from None


def pip_line(extra: str) -> str:
    # It has to be this environment's pip, which finds steelkit installed, and so fetches only what
    # the extra adds. Any other would look for steelkit on PyPI, where it is not.
    return f'{shlex.quote(sys.executable)} -m pip install "steelkit[{extra}]"'
