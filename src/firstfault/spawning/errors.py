"""Puts the verdict on the exception that `spawn` raises. Imported only once there is one."""

from __future__ import annotations

import json
import sys
import traceback
from typing import Any

import msgspec

from firstfault.language import default_lang
from firstfault.report import plain, safe, text
from firstfault.verdict import Verdict


class Shaped(dict[str, Any]):
    """The verdict's JSON, whose keys can also be read as attributes, like those of `firstfault.explain()`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def attach(error: Exception, answer: object, *, report: bool = False) -> None:
    """With no answer from the side process, the traceback is explained as a log would be."""
    lang = default_lang()
    try:
        verdict = msgspec.convert(answer, Verdict) if answer else _explain(error)
        verdict = safe.rewritten(verdict, safe.without_credentials)
        vars(error)["verdict"] = json.loads(plain.to_json(verdict), object_hook=Shaped)
        if report:
            width, colour = text.terminal(sys.stderr)
            print(text.render(verdict, lang, width=width, colour=colour, run=None), file=sys.stderr)
        if sys.version_info >= (3, 11):  # the traceback is printed after our report, so it ends with the gist
            error.add_note(f"firstfault: {plain.one_line(verdict, lang)}")
    except Exception as bug:
        print(f"firstfault: warning: our diagnosis failed ({bug!r})", file=sys.stderr)


def _explain(error: Exception) -> Verdict:
    from firstfault.api import conclude
    from firstfault.events.job import Output

    return conclude([Output(text="".join(traceback.format_exception(error)), source="traceback")], default_lang())
