"""Every kind of reading, for whoever decodes them."""

from __future__ import annotations

import functools
import operator
from typing import Any

from firstfault.events import batches, checkpoints, timing, weights  # noqa: F401
from firstfault.events.training import Reading

ANY_READING: Any = functools.reduce(operator.or_, Reading.__subclasses__())
