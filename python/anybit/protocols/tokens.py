"""/tokenize and /detokenize, for the clients of both llama-server and vLLM."""

from anybit._core import InvalidArgument
from anybit.protocols.completions import spelling
from anybit.protocols.fields import Count, ForModel, Items, also
from anybit.text.dialect.tools import Json
from anybit.text.tokenizer import Tokenizer

#: The most tokens that these routes take or give.
MOST_TOKENS = 2**20


class Tokenize(ForModel):
    #: llama-server's name, and vLLM's, which adds special tokens by default.
    content: str | None = None
    prompt: str | None = None
    add_special: bool | None = also("add_special", "add_special_tokens")
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False
    #: With these, the request is read as a chat completion too.
    messages: Items[Json] | None = None

    def tokens(self, tokenizer: Tokenizer) -> list[int]:
        if (self.content is None) == (self.prompt is None):
            raise InvalidArgument("give either a content, a prompt or messages")
        return tokenizer.encode(
            self.content or self.prompt or "",
            add_special_tokens=self.content is None
            if self.add_special is None
            else self.add_special,
            parse_special=self.parse_special,
            context_length=MOST_TOKENS,
        )

    def answer(self, tokenizer: Tokenizer, tokens: list[int]) -> Json:
        def with_piece(token: int) -> Json:
            data = tokenizer.token_bytes(token)
            text = data.decode(errors="ignore")
            return {"id": token, "piece": text if text.encode() == data else list(data)}

        listed = list(map(with_piece, tokens)) if self.with_pieces else tokens
        spellings = map(spelling, map(tokenizer.token_bytes, tokens))
        more = {"token_strs": list(spellings)} if self.return_token_strs else {}
        return {"tokens": listed, "count": len(tokens)} | more


class Detokenize(ForModel):
    tokens: Items[Count]

    def answer(self, tokenizer: Tokenizer, vocab_size: int) -> Json:
        if len(self.tokens) > MOST_TOKENS or max(self.tokens, default=0) >= vocab_size:
            raise InvalidArgument(f"tokens takes up to {MOST_TOKENS:,} ids under {vocab_size}")
        text = tokenizer.decode(self.tokens, keep_special=True)
        return {"content": text, "prompt": text}
