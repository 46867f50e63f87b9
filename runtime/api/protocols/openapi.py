"""Body schemas for /openapi.json. FastAPI cannot see them, as routes parse their own bodies."""

import json
from functools import cache
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Response

_PARTS = "x-schemas"
_ROOT = "#/components/schemas/"


def body_schema(body: type[msgspec.Struct], *nested: type[msgspec.Struct]) -> dict[str, Any]:
    """Make a route's `openapi_extra`. `nested` are the structs that it names by `schema_ref`."""
    (schema, *_), parts = msgspec.json.schema_components([body, *nested], ref_template="{name}")
    names = {part: _public_name(body.__name__, part) for part in parts}
    assert len(set(names.values())) == len(names), f"two structs share a name: {[*names]}"

    def published(value: dict[str, Any]) -> dict[str, Any]:
        for key in "$ref", "title":
            if isinstance(part := value.get(key), str) and part in names:
                value[key] = _ROOT + names[part] if key == "$ref" else part.lstrip("_")
        return value

    schema, parts = json.loads(json.dumps([schema, parts]), object_hook=published)
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
        _PARTS: {names[part]: each for part, each in parts.items()},
    }


def schema_ref(body: str, struct: type[msgspec.Struct]) -> msgspec.Meta:
    """Annotate a dict of `body` that is converted to `struct` later."""
    return msgspec.Meta(extra_json_schema={"$ref": _ROOT + _public_name(body, struct.__name__)})


def schema_routes(app: FastAPI) -> APIRouter:
    """Serve `/openapi.json`, which is encoded only once."""
    router = APIRouter()
    encoded = cache(lambda: msgspec.json.encode(_gather_schemas(app.openapi())))

    @router.api_route("/openapi.json", methods=["GET", "HEAD"], include_in_schema=False)
    async def schema() -> Response:
        return Response(encoded(), media_type="application/json")

    return router


def _gather_schemas(document: dict[str, Any]) -> dict[str, Any]:
    """Move what `body_schema` left in the routes to where its references point."""
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    for operations in document["paths"].values():
        for operation in operations.values():
            schemas.update(operation.pop(_PARTS, {}))
            operation["responses"].pop("422", None)  # a bad parameter is a 400 here
    return document


def _public_name(body: str, struct: str) -> str:
    """Name a schema. Generated clients name their types so: do not rename a body's structs."""
    return body if struct == body else f"{body}.{struct.lstrip('_')}"
