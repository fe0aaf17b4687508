"""An answer as its tokens come: where it ends, and which words may be shown already."""

from collections.abc import Sequence

from cosmos_ray.models.language.tokenizer import Tokenizer

_HALF_A_LETTER = "\ufffd"
_LONGEST_WAIT = 16  # tokens; bytes that have made no letter by then never will


class Draft:
    def __init__(
        self, tokenizer: Tokenizer, limit: int, stops: Sequence[str] = (), live: bool = False
    ) -> None:
        self._tokenizer, self._stops, self._live = tokenizer, stops, live
        self.limit, self.stop_ids = limit, tokenizer.stop_ids()
        self.tokens: list[int] = []
        self._stopped = False
        self._written, self._shown = "", 0
        self._context = self._read = 0  # tokens: a token's text may depend on the one before it

    @property
    def ended(self) -> bool:
        return self._stopped or len(self.tokens) >= self.limit

    @property
    def cut_off(self) -> bool:
        return not self._stopped

    @property
    def text(self) -> str:
        """Once it has ended. It starts with all that `add` has returned."""
        whole = self._written + self._unread()
        return whole[: min([len(whole), *(whole.find(s) for s in self._stops if s in whole)])]

    def add(self, tokens: Sequence[int]) -> str:
        """If it is `live`, the new words that cannot turn out to begin a stop."""
        self.tokens += tokens
        self._stopped = bool(self.stop_ids.intersection(tokens))
        if not (self._live or self._stops):
            return ""
        new, longest = self._unread(), max(map(len, self._stops), default=1)
        waits = new.endswith(_HALF_A_LETTER) and len(self.tokens) - self._read < _LONGEST_WAIT
        if new and (self.ended or not waits):
            self._written += new
            self._context, self._read = self._read, len(self.tokens)
            self._stopped |= any(s in self._written[-len(new) - longest :] for s in self._stops)
        if self.ended or not self._live:
            return ""
        words = self._written[self._shown : max(len(self._written) - longest + 1, 0)]
        self._shown += len(words)
        return words

    def _unread(self) -> str:
        known, all_of_it = self._tokenizer.decode(
            [
                [token for token in self.tokens[self._context : end] if token not in self.stop_ids]
                for end in (self._read, None)
            ]
        )
        return all_of_it[len(known) :]
