"""From a checked example to the token rows that trainers and engines read."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cosmos_ray.config.data import DataSettings, ReplyData
from cosmos_ray.config.sampling import RolloutSettings
from cosmos_ray.config.sections import MediaSettings, ModelSettings
from cosmos_ray.errors import UserError
from cosmos_ray.models.language.chat import ChatTemplate, Span
from cosmos_ray.models.language.tokenizer import Tokenizer
from cosmos_ray.models.source import model_folder
from cosmos_ray.protocols.batch import (
    Batch,
    Example,
    Fields,
    Inline,
    Messages,
    Row,
    as_turns,
    text_of,
)
from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.protocols.tokens import Ids

if TYPE_CHECKING:
    from cosmos_ray.models.language.processor import Processor

Mask = NDArray[np.bool_]


class TokenEncoder:
    def __init__(
        self, model: ModelSettings, data: DataSettings, rollout: RolloutSettings | None = None
    ) -> None:
        folder = model_folder(model, weights=False)
        self.tokenizer, self._data, self._rollout = Tokenizer(folder), data, rollout
        for key in ("logit_bias", "stop_token_ids") if rollout else ():
            if (token := max(getattr(rollout, key), default=0)) >= self.tokenizer.vocab_size:
                raise UserError(f"rollout.{key}: the model has no token {token}.")
        self.longest = 0  # of the examples so far, with room for a completion
        self._processor = None
        if self.tokenizer.sees:
            from cosmos_ray.models.language.processor import Processor  # it needs torchvision

            self._processor = Processor(folder, model.media)
            self._marks = self.tokenizer.library.convert_tokens_to_ids(self._processor.marks)
        elif model.media != MediaSettings():
            raise UserError(f"model.media has no effect: {model.path} reads only text.")
        template = self._processor.template if self._processor else None
        self._template = ChatTemplate(self.tokenizer, template, data.template_args)

    def end_id(self) -> int:
        """The token with which the model would end a reply."""
        library, templated = (
            self.tokenizer.library,
            self._data.chat_template and self._template.exists,
        )
        end = self._template.end_token if templated else None
        return library.convert_tokens_to_ids(end or library.eos_token)

    def fits(self, example: Example) -> bool:
        rows = self._rows(example, decode=False)
        own = sum(len(fields.get("token_ids", ())) for fields in rows)
        shared = max((len(fields["prompt_ids"]) for fields in rows), default=0)
        room = self._rollout.max_tokens if self._rollout else 0
        self.longest = max(self.longest, shared + own + room)
        return bool(rows)

    def encode(self, example: Example, key: int) -> Batch:
        rows, payload = [], {}
        for member, fields in enumerate(self._rows(example, decode=True)):
            sizes = len(fields["prompt_ids"]), len(fields.get("token_ids", ()))
            rows.append(Row(seed_for(key, member) if member else key, key, member, *sizes))
            payload[rows[-1].id] = fields if example.replies else fields | {"example": example}
        return Batch(tuple(rows), (Inline(payload),))

    def _rows(self, example: Example, decode: bool) -> list[Fields]:
        rows: list[Fields] = []
        for reply in [*example.replies] or (None,):
            try:
                ids, own, extra = self._tokens(example, reply, decode)
            except ValueError as error:
                raise UserError(
                    f"{example.origin}: the model's chat template or processor failed: {error}"
                ) from None
            if rows and extra:
                extra = {"media": rows[0]["media"]}  # a pair keeps one copy
            if not len(ids) or own[0] or (reply is not None and not own.any()):
                raise UserError(f"{example.origin}: the model's tokenizer finds no tokens in it.")
            if not (length := self._kept(ids, own, example, bool(extra))):
                return []
            ids, own = ids[:length], own[:length]
            rows.append({"prompt_ids": ids[~own]} | extra)
            if reply is not None:
                rows[-1] |= {"token_ids": ids[own], "token_at": np.cumsum(~own)[own]}
        return rows

    def _tokens(
        self, example: Example, reply: str | Messages | None, decode: bool
    ) -> tuple[Ids, Mask, Fields]:
        prompt, system = example.prompt, self._data.system_prompt
        if isinstance(prompt, str) and not (self._data.chat_template and self._template.exists):
            text = f"{system}\n\n{prompt}" if system else prompt
            whole = text if reply is None else f"{text}{reply}{self.tokenizer.library.eos_token}"
            return *self._tokenize(whole, [(len(text), len(whole))], add_special=True), {}

        opening = as_turns(prompt, "user")
        if system and opening[0]["role"] != "system":
            opening = [{"role": "system", "content": system}, *opening]
        messages = written = opening + as_turns(reply or [], "assistant")
        shown = []
        if not all(isinstance(message["content"], str) for message in messages):
            processor = self._check_media(messages, example)
            shown = processor.decode(messages, example.origin) if decode else []
            written = processor.for_template(messages, shown)
        spans: list[Span] = []
        if reply is None:
            text = self._template.prompt(written, example.tools)
        else:
            text, spans = self._template.chat(written, example.tools, len(opening))
        ids, own = self._tokenize(text, spans, add_special=False)
        if not shown:
            return ids, own, {}
        expanded, media = processor.process(text, shown, messages)
        return expanded, _carried_over(own, ids, expanded, self._marks), {"media": media}

    def _tokenize(self, text: str, spans: list[Span], add_special: bool) -> tuple[Ids, Mask]:
        """With the tokens that reach into a span."""
        made = self.tokenizer.library(
            text, add_special_tokens=add_special, return_offsets_mapping=True, verbose=False
        )
        ids = np.array(made["input_ids"], np.int64)
        starts, ends = np.array(made["offset_mapping"], np.int64).reshape(-1, 2).T
        own = np.zeros(len(ids), bool)
        for start, end in spans:
            own |= (ends > start) & (starts < end)
        return ids, own

    def _check_media(self, messages: Messages, example: Example) -> "Processor":
        if self._processor is None:
            raise UserError(f"{example.origin}: it shows media, but the model reads only text.")
        for mark in self._processor.marks:
            if any(mark in text_of(message) for message in messages):
                raise UserError(
                    f"{example.origin}: its text has {mark}, which the model would take for one "
                    "more picture. Remove it."
                )
        return self._processor

    def _kept(self, ids: Ids, own: Mask, example: Example, has_media: bool) -> int:
        """How many of the row's tokens to keep; none if it is to be left out."""
        data, rollout = self._data, self._rollout
        if isinstance(data, ReplyData):
            limit, rule = data.max_length, f"data.max_length={data.max_length}"
        elif rollout:
            limit = rollout.max_model_len - rollout.max_tokens
            rule = (
                f"rollout.max_model_len={rollout.max_model_len}, less "
                f"rollout.max_tokens={rollout.max_tokens}"
            )
        else:
            return len(ids)
        if len(ids) <= limit:
            return len(ids)
        if data.overlong == "error":
            raise UserError(
                f"{example.origin}: its {len(ids)} tokens exceed {rule}. Raise that"
                + ", lower model.media.max_pixels or max_frames" * has_media
                + ", or set data.overlong=skip."
            )
        if data.overlong == "skip" or not own[:limit].any():
            return 0
        length = int(np.flatnonzero(own[:limit])[-1]) + 1
        return 0 if has_media and np.isin(ids[length:], self._marks).any() else length


def _carried_over(own: Mask, plain: Ids, expanded: Ids, marks: list[int]) -> Mask:
    """Find each own run again, by the text that leads up to it from the last placeholder."""
    haystack, found = "".join(map(chr, expanded)), np.zeros(len(expanded), bool)
    placeholders = np.flatnonzero(np.isin(plain, marks))
    done = at = 0
    for start, end in np.flatnonzero(np.diff(own, prepend=False, append=False)).reshape(-1, 2):
        # The token after a placeholder may be rewritten with it.
        lead = min(max([done, *(placeholders[placeholders < start] + 2)]), start)
        if (at := haystack.find("".join(map(chr, plain[lead:end])), at)) < 0:
            raise ValueError("it rewrote the assistant's text")
        at, done = at + end - lead, end
        found[at - (end - start) : at] = True
    return found
