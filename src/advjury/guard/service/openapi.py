"""This module describes `/predict` for the OpenAPI page. The route itself reads its body as a stream."""

from typing import Any

from pydantic import BaseModel, Field


class Answer(BaseModel):
    """This is the verdict on one image."""

    rejected: bool = Field(description="If true, do not act on this image.")
    label: int | None = Field(
        None,
        description="The predicted class. Left out if rejected, unless the service has "
        "--no-hide-score.",
    )
    class_name: str | None = Field(None, alias="class", description="The label's name, if any.")
    confidence: float | None = Field(None, description="Only with --no-hide-score.")
    score: float | None = Field(None, description="Only with --no-hide-score; null if not finite.")


class Row(Answer):
    """This is the verdict on one of a form's files. A file that cannot be judged is rejected."""

    file: str = Field(description="The name that the client gave.")
    error: str | None = Field(None, description="Why the file could not be judged.")
    status: int | None = Field(
        None, description="With `error`: the HTTP status that this file would get if sent alone."
    )


class Refusal(BaseModel):
    """This says why a request failed, and what to do."""

    detail: str


_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"file": {"type": "array", "items": _FILE}}}
_REFUSALS = {
    400: "The file is damaged, or the form is malformed or holds no file.",
    401: "The API key is missing or wrong.",
    408: "The upload stalled or was too slow.",
    413: "The file has too many bytes or pixels, or the form too many parts.",
    500: "The guard failed on this image.",
    503: "The queue is full, or the service has failed.",
    504: "There was no verdict before the deadline.",
}

PREDICT: dict[str, Any] = {
    "response_model": Answer | list[Row],
    "response_description": "One answer for a raw body, and a row for each file of a form.",
    "responses": {
        status: {"model": Refusal, "description": text} for status, text in _REFUSALS.items()
    },
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {
                "multipart/form-data": {"schema": _FORM},
                "application/octet-stream": {"schema": _FILE},
            },
        }
    },
}
