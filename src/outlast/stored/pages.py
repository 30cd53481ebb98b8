"""OpenAI's form of a list, which a client reads page by page."""

import itertools
from collections.abc import Iterable
from typing import Any


def page_of(objects: Iterable[dict[str, Any]], limit: int) -> dict[str, Any]:
    found = list(itertools.islice(objects, limit + 1))
    data = found[:limit]
    first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": len(found) > limit}
