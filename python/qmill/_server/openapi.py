"""The OpenAPI description of the requests that the server takes."""

from collections.abc import Mapping

from pydantic.json_schema import models_json_schema

import qmill
from qmill._server.apis.base import Body
from qmill._server.errors import Json


def openapi(bodies: Mapping[str, type[Body]]) -> Json:
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies.values()],
        ref_template="#/components/schemas/{model}",
    )
    anything = {"application/json": {"schema": {"type": "object"}}}
    failure = {"application/json": {"schema": {"type": "object", "required": ["error"]}}}
    responses = {
        "200": {"description": "The answer", "content": anything | {"text/event-stream": {}}},
        "4XX": {"description": "A refusal, which names its cause", "content": failure},
        "503": {"description": "The server is full or is stopping", "content": failure},
    }

    def post(body: type[Body]) -> Json:
        content = {"application/json": {"schema": references[body, "validation"]}}
        return {"requestBody": {"required": True, "content": content}, "responses": responses}

    return {
        "openapi": "3.1.0",
        "info": {"title": "qmill", "version": qmill.__version__},
        "paths": {path: {"post": post(body)} for path, body in bodies.items()},
        "components": {"schemas": definitions["$defs"]},
    }
