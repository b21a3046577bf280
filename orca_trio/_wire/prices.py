"""Estimates dollars from tokens, for a CLI that reports no price, or only as a turn ends.

The prices are those that the installed `genai-prices` was published with. Nothing is fetched.
"""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress

import attrs

from .._tasks import in_thread
from .._values.outcomes import Usage

_LIBRARY = "genai_prices.data"


async def load_prices() -> None:
    """Load the price list in a thread, so that `priced` will not hold up the event loop.

    That takes a few tenths of a second, once in a process. Call it while the CLI is busy.
    """
    # The module is listed as soon as another call has begun to import it.
    if not hasattr(sys.modules.get(_LIBRARY), "providers"):
        await in_thread(importlib.import_module, _LIBRARY, abandon_on_cancel=True)


def priced(usage: Usage, model: str | None) -> Usage:
    """The usage of one model response, with its cost at the list price of that model's maker.

    Price each response and add them up, since a long prompt can cost more for each token.

    Args:
        usage: Its tokens.
        model: The model's name, with or without a provider's prefix. For one that the list lacks,
            `cost_usd` is None.
    """
    import genai_prices

    tokens = genai_prices.Usage(
        input_tokens=usage.input + usage.cache_read + usage.cache_write,
        cache_read_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write,
        output_tokens=usage.output,
    )
    name = (model or "").rpartition("/")[2]
    for provider in (None, "aws") if name else ():  # Bedrock has names of its own
        with suppress(LookupError, ValueError):
            price = genai_prices.calc_price(tokens, name, provider_id=provider).total_price
            return attrs.evolve(usage, cost_usd=float(price))
    return attrs.evolve(usage, cost_usd=None)
