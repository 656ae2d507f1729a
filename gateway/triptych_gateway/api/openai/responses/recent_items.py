"""Keeps recent answers' items in memory, for clients that send back only their ids."""

import json
import threading
from typing import Any

from cachetools import TTLCache
from pydantic import TypeAdapter

from triptych.errors import NotFound
from triptych.settings import MIB
from triptych.telemetry.requests import current_request
from triptych_gateway.api.openai.responses.items import OutputItem

MOST_BYTES = 64 * MIB
SECONDS = 3600  # since an item was last used
OUTPUT_ITEM: TypeAdapter[OutputItem] = TypeAdapter(OutputItem)


class RecentItems:
    """One gateway process's items. Only the caller that was given one can refer to it."""

    def __init__(self) -> None:
        self._items: TTLCache[object, str] = TTLCache(MOST_BYTES, SECONDS, getsizeof=len)
        self._lock = threading.Lock()  # bodies are read on threads

    def keep(self, item: dict[str, Any]) -> None:
        if len(text := json.dumps(item)) <= MOST_BYTES:
            with self._lock:
                self._items[current_request().caller_name, item["id"]] = text

    def find(self, item_id: str) -> OutputItem:
        key = current_request().caller_name, item_id
        with self._lock:
            if not (text := self._items.get(key)):
                raise NotFound(
                    f"the item_reference {item_id[:100]!r} has expired, or is from another gateway "
                    "process. Set `store` to false, so that the client sends whole items"
                )
            self._items[key] = text
        return OUTPUT_ITEM.validate_json(text)
