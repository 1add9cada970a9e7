"""Where an answer must end and what form it must have, under every name that clients use."""

import json
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from anybit._core import InvalidArgument
from anybit.protocols.fields import Fields, Items, also
from anybit.text.dialect.tools import Json

#: -1 is no limit.
MostTokens = Annotated[int, Field(ge=-1, lt=2**31)]
#: vLLM and SGLang also take a schema as a string of JSON.
Schema = Annotated[Json, BeforeValidator(lambda s: json.loads(s) if isinstance(s, str) else s)]
#: Each asks for a limit or a constraint that anybit lacks.
REFUSED_LIMITS = (
    "(max|min).*tok.*|(max|min)(gen|new)?len(gth)?|maxtime|tmaxpredictms|guided.*|structuraltag"
    "|stop(token|regex|strings|words).*|badwords.*|banned.*|allowedtokenids|ignoreeos|baneostoken"
    "|truncateprompttokens|logitsprocessors|grammar(lazy|triggers|string)|response(json)?schema"
    "|includestop.*|responsemimetype|(thinking|reasoning)(token)?budget.*"
)
TOKEN_LIMITS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
)


class NamedSchema(Fields):
    binding: ClassVar[tuple[str, ...]] = ("schema",)

    schema_: Schema | None = also("schema", "value")


class ResponseFormat(NamedSchema):
    binding = ("schema", "json_schema")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def schemas(self) -> list[Json]:
        given = (one.schema_ for one in (self, self.json_schema) if one)
        return [schema for schema in given if schema is not None]

    @model_validator(mode="after")
    def _check(self) -> "ResponseFormat":
        if (self.type == "json_schema" or self.json_schema) and not self.schemas:
            raise ValueError("a json_schema needs its schema, in a field named schema")
        if self.type == "text" and any(self.schemas):
            raise ValueError("it has a schema, so its type must be json_schema")
        return self


class FormatSettings(Fields):
    binding = ("format",)

    format: ResponseFormat | None = None
    #: Anthropic has it here.
    effort: str | None = None


class StructuredOutputs(Fields):
    """vLLM's."""

    binding = ("json", "regex", "choice", "grammar", "json_object")
    refused = "(?!disable(anywhitespace|fallback)$).*"

    json_: Schema | None = Field(None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class Limits(Fields):
    binding: ClassVar[tuple[str, ...]] = (
        *TOKEN_LIMITS,
        *("stop", "json_schema", "regex", "choices", "grammar"),
        *("response_format", "structured_outputs"),
    )

    max_tokens: MostTokens | None = None
    max_completion_tokens: MostTokens | None = None
    max_output_tokens: MostTokens | None = None
    max_new_tokens: MostTokens | None = None
    n_predict: MostTokens | None = None
    num_predict: MostTokens | None = None
    stop: str | Items[str] | None = also("stop", "stop_sequences")
    json_schema: Schema | None = also("json_schema", "schema", "guided_json")
    regex: str | None = also("regex", "guided_regex")
    choices: Items[str] | None = also("choices", "guided_choice")
    grammar: str | None = also("grammar", "guided_grammar", "ebnf")
    response_format: ResponseFormat | None = also("response_format", "output_format")
    structured_outputs: StructuredOutputs | None = None

    def most_tokens(self, usual: int | None) -> int | None:
        """The smallest of the limits that are given, which honours them all."""
        given = [most for name in TOKEN_LIMITS if (most := getattr(self, name)) is not None]
        return min((most for most in given if most >= 0), default=None if given else usual)

    def constraints(self, own: FormatSettings | None) -> Json:
        """As `anybit.Options` has them. `own` is where this protocol has its format."""
        formats = [one for one in (self.response_format, own and own.format) if one]
        other = self.structured_outputs or StructuredOutputs.model_validate({})
        asked: Json = {
            "schema": [
                self.json_schema,
                other.json_,
                *(s for f in formats for s in f.schemas if s),
            ],
            "regex": [self.regex, other.regex],
            "choices": [self.choices, other.choice],
            "grammar": [self.grammar, other.grammar],
        }
        wants_object = other.json_object or any(one.type != "text" for one in formats)
        found: Json = {"schema": {"type": "object"}} if wants_object else {}
        for kind, values in asked.items():
            if given := [value for value in values if value not in (None, "")]:
                if given.count(given[0]) < len(given):
                    raise InvalidArgument(f"the {kind} is given twice, with different values")
                found[kind] = given[0]
        return found
