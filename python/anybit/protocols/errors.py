"""Why a request got no answer, in each protocol's form."""

from typing import Any

from pydantic import ValidationError

from anybit import _core
from anybit.text.chat_template import TooLong

#: By status: OpenAI's code, and Anthropic's type.
_KINDS = {
    401: ("invalid_api_key", "authentication_error"),
    403: ("forbidden", "permission_error"),
    404: ("not_found", "not_found_error"),
    413: ("request_too_large", "request_too_large"),
    429: ("rate_limit_exceeded", "rate_limit_error"),
    500: ("server_error", "api_error"),
    503: ("out_of_memory", "overloaded_error"),
}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        usual, self._type = _KINDS.get(status, (None, "invalid_request_error"))
        self.code = "model_not_found" if (status, param) == (404, "model") else code or usual

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    def for_anthropic(self) -> dict[str, Any]:
        return {"type": "error", "error": {"type": self._type, "message": str(self)}}

    def for_ollama(self) -> dict[str, Any]:
        """Its program knows a missing model by these words."""
        return {
            "error": f"model not found: {self}" if self.code == "model_not_found" else str(self)
        }


class PastContext(Refusal):
    """Clients know this error by its first words, and then shorten the conversation."""

    def __init__(self, error: TooLong) -> None:
        super().__init__(400, str(error), code="context_length_exceeded")
        self._error = error

    def for_openai(self) -> dict[str, Any]:
        tokens, most = self._error.tokens, self._error.most
        words = f"This model's maximum context length is {most} tokens. However, your messages "
        words += f"resulted in {tokens} tokens. Your input exceeds the context window: {self}"
        return {"error": super().for_openai()["error"] | ({"message": words} if most else {})}

    def for_anthropic(self) -> dict[str, Any]:
        tokens, most = self._error.tokens, self._error.most
        counts = f"{tokens} tokens > {most} maximum; " if most else ""
        return Refusal(400, f"prompt is too long: {counts}{self}").for_anthropic()


def _invalid(errors: Any) -> Refusal:
    """From pydantic's list. Where a field may have several forms, the deepest error is the one
    about the form that was meant."""
    error = max(errors, key=lambda one: len(one["loc"]))
    forms = ("str", "int")
    steps = [str(s) for s in error["loc"] if s not in forms and not set(str(s)) & set("[-")]
    place = ".".join(step for step in steps if not step[:1].isupper())[:200]
    reason = error["msg"].removeprefix("Value error, ")
    named = not place and error["type"] == "value_error" and not reason.startswith("it ")
    return Refusal(400, ("" if named else f"{place or 'the body'}: ") + reason[:400], place or None)


def refusal_for(error: Exception) -> Refusal | None:
    """None for an error that nothing explains but a bug."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ValidationError):
        return _invalid(error.errors(include_input=False))
    if isinstance(error, TooLong):
        return PastContext(error)
    if isinstance(error, _core.InvalidArgument | _core.Unsupported | _core.FormatError):
        return Refusal(400, str(error))
    if isinstance(error, RecursionError):
        return Refusal(400, "the body is nested too deeply")
    if isinstance(error, MemoryError):
        return Refusal(503, str(error) or "out of memory")
    return Refusal(500, str(error)) if isinstance(error, _core.Error) else None
