"""Run a job whenever something triggers it: a schedule, a webhook, or a source of your own.

`serve` saves each `Trigger` before it is acknowledged, runs each key once, and carries on after a
kill. `cron` and `webhook` are sources for it.
"""

from ._cron import cron
from ._service import serve
from ._triggers import Trigger
from ._webhook import webhook

__all__ = ["Trigger", "cron", "serve", "webhook"]
