"""The routes of the wire APIs: generation, the list of models, and counting tokens."""

import time
from typing import Any

from fastapi import APIRouter, Response

from runtime.api.body import parse
from runtime.api.chat.tokenizer import TooManyTokens
from runtime.api.errors import ApiError, overlong
from runtime.api.frontend import Frontend
from runtime.api.http.token_routes import MAX_TOKENS
from runtime.api.http.transport import add_generation_route, computed_response, json_response
from runtime.api.protocols.anthropic import formatter as anthropic
from runtime.api.protocols.anthropic.body import MessagesBody
from runtime.api.protocols.generate import GenerateBody, SamplingParams
from runtime.api.protocols.openai.chat_body import ChatBody
from runtime.api.protocols.openai.completions import CompletionBody
from runtime.api.protocols.openapi import body_schema
from runtime.api.protocols.responses.body import ResponsesBody

_MESSAGES = "/v1/messages"


def model_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()
    add_generation_route(router, frontend, "/v1/completions", CompletionBody)
    add_generation_route(router, frontend, "/generate", GenerateBody, SamplingParams)
    add_generation_route(router, frontend, "/v1/chat/completions", ChatBody)
    add_generation_route(router, frontend, "/v1/responses", ResponsesBody)
    add_generation_route(router, frontend, _MESSAGES, MessagesBody)
    name, created = frontend.facts.model_name, int(time.time())

    def card() -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "flipserve",
            "max_model_len": frontend.scheduler.ready.context_length,
        }

    @router.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card()]})

    @router.get("/v1/models/{id:path}")
    async def model(id: str) -> Response:
        if id != name:
            message = f"this server has no such model; ask for {name}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return json_response(card())

    def count(data: bytes) -> dict[str, int]:
        chat = parse(data, MessagesBody).chat_input().chat
        limit = max(MAX_TOKENS, frontend.scheduler.ready.context_length)
        try:
            return {"input_tokens": len(frontend.tokenize(chat, limit))}
        except TooManyTokens as error:
            raise overlong(f"messages has {error}; count it in parts", "messages") from None

    @router.post(f"{_MESSAGES}/count_tokens", openapi_extra=body_schema(MessagesBody))
    async def count_tokens() -> Response:
        return computed_response(frontend, count)

    return router


def error_body(path: str, error: ApiError) -> Any:
    """Return an error response's JSON, in the shape that the path's clients expect."""
    return anthropic.error_body(error) if path.startswith(_MESSAGES) else error.body()
