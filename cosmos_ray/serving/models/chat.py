"""A language model that starts each request as it comes, beside those that are under way."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.inference.batch.reasoning import question_for
from cosmos_ray.inference.batch.stage import Guard
from cosmos_ray.inference.followers import crew_of
from cosmos_ray.inference.jobs import Failure
from cosmos_ray.inference.reasoner import Question, Reasoner
from cosmos_ray.inference.upsampling import cleaned
from cosmos_ray.protocols.batch import text_of
from cosmos_ray.serving.catalog import Served
from cosmos_ray.serving.messages import Conversation, Made, Order, Reply, Step, Words
from cosmos_ray.serving.models.base import Model, Seat, Ticket, unpacked
from cosmos_ray.serving.models.draft import Draft

_SHARE_OF_ITS_MEMORY = 0.85


@dataclass(frozen=True)
class _Running:
    ticket: Ticket
    draft: Draft
    prompt_tokens: int


class ChatModel(Model):
    def __init__(self, served: Served, seat: Seat) -> None:
        self.served, self._seat = served, seat
        setup, device = served.setup, seat.device
        self._guard, gib = Guard(setup, device), setup.settings.gpu_memory_gib
        if device.type == "cuda" and gib is None:
            free, total = torch.cuda.mem_get_info(device)
            gib = min(free, seat.gpus * total) * _SHARE_OF_ITS_MEMORY / 2**30
        self._reasoner = Reasoner(
            setup.card.source,
            getattr(torch, setup.settings.precision_on(device.type)),
            device,
            adapter=setup.adapter_of("reasoner"),
            max_model_len=setup.settings.max_model_len,
            sequences=seat.batch,
            memory_gib=gib,
            quantization=setup.settings.quantization_method,
            crew=crew_of(seat.layout.ranks, device),
        )
        self._running: dict[str, _Running] = {}
        self._keys = map(str, itertools.count())

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def choose(self, waiting: Sequence[Ticket]) -> list[Ticket]:
        return list(waiting[: self._seat.batch - len(self._running)])

    def work(self, tickets: Sequence[Ticket]) -> None:
        engine = self._reasoner.engine
        for ticket in tickets:
            ticket.start(self.served.version, len(self._running) + 1)
            with ticket.alone():
                self._begin(ticket)
        for key, tokens in self._step().items():
            if running := self._running.get(key):
                self._advance(running, tokens)
        for key, running in list(self._running.items()):
            if running.draft.ended or running.ticket.dropped:
                engine.abort(key)
                del self._running[key]

    def read(self, served: Served) -> Callable[[], None]:
        return self._reasoner.read(served.setup.card.source, served.setup.adapter_of("reasoner"))

    def _step(self) -> dict[str, list[int]]:
        try:
            return self._reasoner.engine.step() if self._running else {}
        except Exception as error:
            if self._seat.device.type == "cuda":  # nothing is known of the engine's state
                raise
            for running in self._running.values():
                running.ticket.fail(Failure.of(error))
                running.ticket.dropped = True
            return {}

    def _begin(self, ticket: Ticket) -> None:
        asked, tokenizer = ticket.request, self._reasoner.encoder.tokenizer
        if isinstance(asked, Order):
            self._check(asked.sample.prompt, asked.sample.system_prompt)
            with unpacked(asked) as (_, files):
                question = question_for(asked.sample, files, self.served.setup.settings.upsampler)
                request = self._reasoner.request(question)
            draft = Draft(tokenizer, request.sampling.max_tokens)
        else:
            self._check(*map(text_of, asked.messages))
            request = self._reasoner.request(
                Question(asked.messages, asked.sampling, asked.seed, "messages", asked.video_fps)
            )
            live = asked.streamed and not self.served.setup.guarded  # a guard reads all first
            draft = Draft(tokenizer, request.sampling.max_tokens, asked.stops, live)
        self._reasoner.engine.add(key := next(self._keys), request, draft.stop_ids)
        self._running[key] = _Running(ticket, draft, len(request.prompt_ids))

    def _advance(self, running: _Running, tokens: list[int]) -> None:
        ticket, draft, asked = running.ticket, running.draft, running.ticket.request
        if words := draft.add(tokens):
            ticket.tell(Words(words))
        if not draft.ended:
            if isinstance(asked, Order) and len(draft.tokens) % 16 == 0:
                ticket.tell(Step(len(draft.tokens), draft.limit))
            return
        with ticket.alone():
            text = draft.text
            if isinstance(asked, Order) and asked.sample.model_mode != "reasoner":
                ticket.finish(_caption(text))  # the generator's guard reads it
                return
            self._guard.text([], text, "output")
            if isinstance(asked, Conversation):
                ticket.finish(Reply(text, draft.cut_off, running.prompt_tokens, len(draft.tokens)))
            else:
                ticket.finish(Made({"reasoner_text": text}, {"reasoner_text.txt": text.encode()}))

    def _check(self, *texts: str | None) -> None:
        for text in texts:
            self._guard.text([], text, "prompt")


def _caption(text: str) -> str:
    try:
        return cleaned(text)
    except RunError as error:  # the request's seed and length decide this
        raise UserError(f"prompt_upsampling: {error}") from None
