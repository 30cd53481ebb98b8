"""Who a sequence runs for. The engine divides itself evenly among API keys, and a key's part among its calls."""

from typing import NamedTuple


class Share(NamedTuple):
    tenant: int = 0  # the API key's number. Each has its own prefix cache
    call: int = 0  # one HTTP request or Python call, with all of its prompts and choices
