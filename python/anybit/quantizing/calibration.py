"""The texts from which the quantizer learns what matters in a model."""

import contextlib
import json
import random
from pathlib import Path

from anybit._core import FormatError, InvalidArgument
from anybit.llm.engine import Engine
from anybit.llm.model import Model, load
from anybit.system.files import read_optional_json
from anybit.system.progress import progress_bar
from anybit.text.tokenizer import Tokenizer

#: The most tokens of one text, and the fewest texts.
LENGTH, FEWEST = 256, 8
DEFAULT_TOKENS = 16384

_SUBJECTS = [
    "a medieval war",
    "cell biology",
    "a rock band",
    "tax law",
    "a river in Asia",
    "baking bread",
    "a football season",
    "black holes",
    "a railway line",
    "insomnia",
    "a video game",
    "inflation",
    "an old novel",
    "a hurricane",
    "the Roman senate",
    "car engines",
    "a television series",
    "prime numbers",
    "coral reefs",
    "a painter's life",
    "climbing",
    "an election",
    "vaccines",
    "a cathedral",
    "chemistry at home",
    "grief",
    "a warship",
]
_REQUESTS = (
    "Write an encyclopedia article about {}, with names, dates and figures.",
    "Explain {} to a child.",
    "Write a news report on {}.",
    "Tell a story that involves {}.",
    "Make a table of facts about {}, and comment on it.",
    "Two friends argue about {}. Write their dialogue.",
    "Invent an arithmetic problem about {}, and solve it step by step.",
)
_PROGRAMS = [
    "sorts records by date",
    "parses a CSV file",
    "finds the shortest path in a graph",
    "serves JSON over HTTP",
    "counts words",
    "multiplies matrices",
    "keeps a cache of recent results",
]
_LANGUAGES = ("Python", "C++", "JavaScript", "SQL", "Rust", "Bash", "Java")
_ABROAD = (
    "Erkläre ausführlich, wie ein Gewitter entsteht.",
    "Raconte l'histoire d'une ville de France.",
    "Escribe una receta y explica cada paso.",
    "请介绍一下中国古代的重要发明。",
    "Расскажи подробно, как работает сердце.",
    "日本の四季について説明してください。",
    "Descreva uma viagem pelo Brasil.",
    "اكتب مقالاً قصيراً عن أهمية الماء.",
    "भारत की नदियों के बारे में बताइए।",
    "Spiega come si fa il pane.",
)
#: How a text without a chat template begins.
_OPENINGS = (
    "{}\n\nThe",
    "This article is about {}.",
    "In 1",
    "The history of {} ",
    "I have been reading about {}, and",
    "Chapter 2\n\n",
    "According to",
    "Abstract. We study {}",
    "#include <",
    "def ",
    "He was born in",
    '"',
)


def _prompt(tokenizer: Tokenizer, choose: random.Random) -> list[int]:
    subject, kind = choose.choice(_SUBJECTS), choose.random()
    if kind < 0.4:
        opening = choose.choice(_OPENINGS).format(subject)
        return [*tokenizer.start_tokens, *tokenizer.encode(opening, add_special_tokens=False)]
    if kind < 0.55:
        text = f"Write a program in {choose.choice(_LANGUAGES)} that {choose.choice(_PROGRAMS)}."
    else:
        text = choose.choice(_ABROAD if kind < 0.7 else _REQUESTS).format(subject)
    if not tokenizer.has_chat_template:
        return tokenizer.encode(f"{text}\n\n")
    return tokenizer.encode_chat([{"role": "user", "content": text}])


def _write(model: Model, tokens: int, progress: bool) -> list[list[int]]:
    choose, length = random.Random(0), min(LENGTH, model.context_length)
    texts: list[list[int]] = []
    # What it writes does not depend on how many texts this leaves room for.
    engine = Engine(model, parallel=16, memory=2**29, speculate=False)
    try:
        with progress_bar("writing calibration text", enabled=progress) as report:
            while (missing := tokens - sum(map(len, texts))) > 0 or len(texts) < FEWEST:
                prompts = [
                    _prompt(model.tokenizer, choose)[: length // 2]
                    for _ in range(max(missing // length, FEWEST))
                ]
                answers = [
                    engine.submit(
                        prompt,
                        max_tokens=length - len(prompt),
                        temperature=1,
                        min_p=0.01,
                        seed=len(texts) + i,
                    )
                    for i, prompt in enumerate(prompts)
                ]
                for prompt, answer in zip(prompts, answers, strict=True):
                    answer.finish()
                    texts.append([*prompt, *answer.tokens])
                    if report:
                        report(min(sum(map(len, texts)), tokens), tokens)
    finally:
        engine.close()
    return texts


def sample(
    folder: Path,
    adapter: Path | None,
    tokens: int,
    *,
    progress: bool = False,
    keep_in: Path | None = None,
) -> list[list[int]]:
    """Texts that the model writes itself, always the same. For that it is loaded in NF4.

    They are kept in the folder `keep_in`, and taken from there by a run that is resumed.
    """
    model = load(folder, quant="nf4", adapter=adapter, kv_bits=8, backend="cpu", cache=False)
    if keep_in is None:
        return _write(model, tokens, progress)
    file = keep_in / f"{model._core.identity}-{tokens}.json"
    with contextlib.suppress(FormatError, KeyError):  # It is missing, or was cut off.
        return list(read_optional_json(file)["texts"])
    texts = _write(model, tokens, progress)
    keep_in.mkdir(mode=0o700, exist_ok=True)
    file.write_text(json.dumps({"texts": texts}))
    return texts


def cut(text: str, tokenizer: Tokenizer, context_length: int, tokens: int) -> list[list[int]]:
    """Pieces that each begin as a text does. Of more than it takes, they come from all over it."""
    before = tokenizer.start_tokens
    words = tokenizer.encode(text, add_special_tokens=False)
    length = min(LENGTH, context_length) - len(before)
    if len(words) < FEWEST * length:
        raise InvalidArgument(
            f"the calibration text has {len(words)} tokens, but needs {FEWEST * length} or more"
        )
    count = min(len(words) // length, max(tokens // length, FEWEST))
    starts = (i * (len(words) // count) for i in range(count))
    return [[*before, *words[start : start + length]] for start in starts]
