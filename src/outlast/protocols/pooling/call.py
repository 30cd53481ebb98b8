"""What the pooling routes share: turning a body into prompts, and running them as one call."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from outlast.api.prompts import prompt_of
from outlast.common import checks
from outlast.frontend.pooling.outputs import PoolingRequestOutput
from outlast.frontend.pooling.params import PoolingParams
from outlast.frontend.request import PreparedRequest, Prompt
from outlast.protocols.intake import MAX_SEQUENCES
from outlast.protocols.pooling.bodies import PoolingFields
from outlast.protocols.service import Caller, Service
from outlast.protocols.unused_fields import account_for_unused

_PARAMS = "truncate_prompt_tokens truncation_side use_activation normalize dimensions prompt_name"


class PoolingCall:
    def __init__(self, service: Service, caller: Caller, body: PoolingFields, id_prefix: str) -> None:
        account_for_unused(body.model_extra)
        if (body.model_extra or {}).get("messages") is not None:
            checks.unsupported("messages", "chat form of this route. Send the text as input")
        self.processor, self._service, self._body = service.engine.processor, service, body
        self.params = PoolingParams(**{name: getattr(body, name, None) for name in _PARAMS.split()})
        self._id = caller.reply_id(id_prefix, body.request_id)
        self._model, self._share = service.model_name(body.model), service.share_of(caller)
        self._prompt_tokens, self._cache_owner = 0, caller.cache_owner

    def prompts(self, field: str, given: Any) -> list[Prompt]:
        """`given` is a text or its token ids, or a list of either."""
        if given in (None, []):
            checks.refuse(field, "a text, or a list of texts that is not empty", given)
        if isinstance(given, str) or isinstance(given[0], int):
            given = [given]
        body = self._body
        prompts = [prompt_of(each) for each in checks.listed(field, given, MAX_SEQUENCES)]
        for prompt in prompts:
            prompt.request_id, prompt.share, prompt.priority = self._id, self._share, body.priority or 0
            prompt.add_special_tokens, prompt.cache_salt = body.add_special_tokens is not False, body.cache_salt
            prompt.lora_request, prompt.cache_owner = self._service.adapters.get(self._model), self._cache_owner
        return prompts

    async def pool(self, task: str, field: str, given: Any) -> list[PoolingRequestOutput]:
        """Embeds or classifies the texts of a field."""
        prompts = self.prompts(field, given)
        return await self.run(
            await asyncio.to_thread(self.processor.prepare_pooling, task, prompts, self.params, field)
        )

    async def run(self, requests: Sequence[PreparedRequest]) -> list[PoolingRequestOutput]:
        self._service.check_health()
        outputs = await self._service.engine.pool(requests)
        self._prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        return outputs

    async def listing(self, items: Callable[[], list[dict[str, Any]]]) -> bytes:
        """The reply in OpenAI's form of a list. It is written off the loop, since it can have millions of numbers."""
        fields = {"object": "list", "created": int(time.time())}
        return await asyncio.to_thread(lambda: self.reply(fields | {"data": items()}, completion_tokens=0))

    def reply(self, fields: dict[str, Any], **more_usage: int) -> bytes:
        usage = {"prompt_tokens": self._prompt_tokens, "total_tokens": self._prompt_tokens, **more_usage}
        return msgspec.json.encode({"id": self._id, "model": self._model, **fields, "usage": usage})
