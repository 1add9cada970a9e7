"""From chats and texts to examples. A prompt has the very tokens that serving gives it."""

from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile

from anybit._core import FormatError, InvalidArgument
from anybit.llm.loaded import LoadedModel
from anybit.llm.options import Options
from anybit.llm.request import encode
from anybit.media.parts import count_pictures
from anybit.text.dialect.reasoning import find_thinking, may_reason
from anybit.text.dialect.tools import Json
from anybit.training.records import Chat, blaming
from anybit.training.trainer import LENGTH, LONGEST, Example


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


class _Writer:
    def __init__(self, model: LoadedModel) -> None:
        self._model, self._tokenizer = model, model.tokenizer
        self._ends = self._tokenizer.end_tokens + model._core.end_tokens
        self._thinking = find_thinking(self._tokenizer.is_added)

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, keep_special=True)

    def _plain(self, text: str) -> list[int]:
        own = self._tokenizer.encode(text, add_special_tokens=False, parse_special=False)
        return self._tokenizer.start_tokens + own

    def _render(self, chat: Chat, messages: list[Json], *, is_prompt: bool) -> list[int]:
        arguments = chat.template_args | {"add_generation_prompt": is_prompt}
        options = Options(tools=chat.tools, template_args=arguments, open_paths=False)
        given = [{key: one[key] for key in one if key != "weight"} for one in messages]
        return encode(self._model, given, options, self._model.context_length).tokens

    def _ends_with(self, tokens: Sequence[int], text: str) -> bool:
        return self._text(tokens[-12:]).rstrip().endswith(text)

    def _reasoning(self, thought: str, prompt: Sequence[int], *, is_open: bool) -> list[int]:
        """As the model writes it, since many templates never do."""
        thinking, templates = self._thinking, self._tokenizer.chat_templates.values()
        if not any(map(may_reason, templates)) or self._ends_with(prompt, thinking.end):
            raise FormatError(
                "it has reasoning_content, but the model's chat template does not let it reason; "
                "put that into the content, or set enable_thinking in chat_template_kwargs"
            )
        line = "" if thinking.between else "\n"
        opening = "" if is_open else thinking.opening + line
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        own = encode(thought.strip() + line, parse_special=False)
        return encode(opening) + own + encode(thinking.end + thinking.between)

    def _turn(self, chat: Chat, before: list[Json], message: Json) -> tuple[list[int], list[int]]:
        """The prompt for a message of the assistant's, and what the model is to write after it."""

        def ending_in(last: Json) -> list[int]:
            return self._render(chat, [*before, last], is_prompt=False)

        prompt, whole = self._render(chat, before, is_prompt=True), ending_in(message)
        start = _shared(prompt, whole)
        if start == len(prompt) or self._text(whole).startswith(self._text(prompt)):
            prompt, answer = whole[:start], whole[start:]  # A token may lie across the two.
        else:  # The template opens an answer otherwise than it writes an old one.
            others = (ending_in({"role": "assistant", "content": text}) for text in "AB")
            answer = whole[min(_shared(whole, other) for other in others) :]
        thought = str(message.get("reasoning_content", ""))
        is_dropped = thought and whole == ending_in(message | {"reasoning_content": ""})
        is_open = self._ends_with(prompt, self._thinking.opening)
        if is_dropped or (is_open and self._thinking.end not in self._text(answer)):
            answer = self._reasoning(thought, prompt, is_open=is_open) + answer
        ends = [i for i, token in enumerate(answer) if token in self._ends]
        return prompt, answer[: ends[-1] + 1] if ends else answer + self._ends[:1]

    def of_chat(self, chat: Chat) -> Iterator[Example]:
        """One, unless the template rewrites earlier turns, as those that drop old reasoning do."""
        if chat.plain and not self._tokenizer.has_chat_template:
            whole = self._plain("".join(chat.plain)) + self._ends[:1]
            start = max(1, _shared(self._plain(chat.plain[0]), whole))
            yield Example.of_tokens(whole[:start], whole[start:], 1)
            return
        if count_pictures(chat.messages):
            raise FormatError("it has a picture, but training takes only text")
        tokens: list[int] = []
        weights: list[float] = []
        for i, message in enumerate(chat.messages):
            if message["role"] != "assistant" or message.get("weight") == 0 or i == 0:
                continue
            prompt, answer = self._turn(chat, chat.messages[:i], message)
            if prompt[: len(tokens)] != tokens:
                yield Example(tokens, weights)
                weights = []
            weights = weights + [0] * (len(prompt) - len(weights)) + [1] * len(answer)
            tokens = prompt + answer
            if len(tokens) > LONGEST:
                break  # It is refused.
        if not tokens:
            raise FormatError("it has no answer of the assistant's to learn")
        yield Example(tokens, weights)

    def of_text(self, text: str, length: int) -> Iterator[Example]:
        """Each piece begins as a text does, and then has the last token of the piece before."""
        start = self._tokenizer.start_tokens
        tokens = self._plain(text) + self._ends[:1] if text.strip() else []
        head: list[int] = []
        done = 1
        while done < len(tokens):
            piece = tokens[done : done + length - len(head) - 1]
            yield Example.of_tokens([*head, tokens[done - 1]], piece, 1)
            head, done = start, done + len(piece)


def _compact(example: Example) -> Example:
    return Example(array("i", example.tokens), array("f", example.weights))


def examples_of(
    model: LoadedModel, records: Sequence[tuple[str, Chat | str]], length: int | None
) -> list[Example]:
    """Every token that is to be learned has the weight 1."""
    writer, examples = _Writer(model), list[Example]()
    most = min(length or LONGEST, model.context_length)
    for place, record in records:
        with blaming(place):
            if isinstance(record, str):
                examples += map(_compact, writer.of_text(record, min(length or LENGTH, most)))
                continue
            for example in writer.of_chat(record):
                if len(example.tokens) > most:
                    what = "--length" if most == length else "the most for this model"
                    raise InvalidArgument(
                        f"it has {len(example.tokens)} tokens, but {what} is {most}"
                    )
                examples.append(_compact(example))
    return examples
