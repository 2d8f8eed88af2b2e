"""A launcher for distributed training that tells you why the job died.

Every public name is imported on first use: the command line and each spawned worker import this package,
and should not pay for what they do not call.
"""

TYPE_CHECKING = False  # `typing` alone takes longer to import than the rest of this file
if TYPE_CHECKING:
    from firstfault.api import explain
    from firstfault.errors import FirstfaultError, InputError, UsageError
    from firstfault.verdict import Attempt, Cause, Consequence, Evidence, Location, Verdict
    from firstfault.version import __version__

__all__ = [
    "Attempt",
    "Cause",
    "Consequence",
    "Evidence",
    "FirstfaultError",
    "InputError",
    "Location",
    "UsageError",
    "Verdict",
    "__version__",
    "explain",
]

_FRAMEWORKS = ("torch", "paddle")
_HOMES = {
    **dict.fromkeys(("Attempt", "Cause", "Consequence", "Evidence", "Location", "Verdict"), "verdict"),
    **dict.fromkeys(("FirstfaultError", "InputError", "UsageError"), "errors"),
    "__version__": "version",
    "explain": "api",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in _FRAMEWORKS:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_FRAMEWORKS})
