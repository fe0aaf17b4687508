"""A language model, such as Cosmos3's reasoner, answers questions on text, images and video."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

import torch
import xxhash
from torch import Tensor

from cosmos_ray import extras
from cosmos_ray.config.base import Quantization
from cosmos_ray.config.data import DataSettings
from cosmos_ray.config.sampling import RolloutSettings, Sampling
from cosmos_ray.config.sections import MediaSettings, ModelSettings, ModelSource
from cosmos_ray.engines.base import Request, StreamingEngine
from cosmos_ray.engines.transformers import TransformersEngine
from cosmos_ray.engines.vllm import VllmEngine
from cosmos_ray.errors import UserError
from cosmos_ray.inference.crew import SOLO, Crew
from cosmos_ray.inference.split_engine import SplitEngine
from cosmos_ray.models.adapter_files import CONFIG
from cosmos_ray.models.language.encoder import TokenEncoder
from cosmos_ray.models.language.pictures import GRID_TYPES, TILE_TYPES
from cosmos_ray.models.library import empty_model, sees
from cosmos_ray.models.source import adapter_folder, model_folder, pin, remembered_media
from cosmos_ray.models.stored import StoredWeights, require_finite_weights
from cosmos_ray.parallel.sharding import weights_of
from cosmos_ray.parallel.world import World
from cosmos_ray.protocols.batch import Example, Messages, text_of
from cosmos_ray.protocols.seeds import seed_for

# Holds an upsampler's prompt and its 20,000 tokens. vLLM needs a cache for one whole context.
MAX_DEFAULT_CONTEXT = 32768
_SHARE_OF_FREE_MEMORY, _COLDEST = 0.9, 1e-5
_CHECKPOINT, _ADAPTER, _MEMORY = "--checkpoint-path", "--adapter-path", "--gpu-memory-gib"

Opened = tuple[TokenEncoder, Iterable[tuple[str, Tensor]]]


@dataclass(frozen=True)
class Question:
    messages: Messages
    sampling: Sampling
    seed: int
    origin: str  # its file and line, for errors
    video_fps: float | None = None


@dataclass(frozen=True)
class Answer:
    text: str
    cut_off: bool  # it reached sampling.max_tokens or the context's end


class Reasoner:
    def __init__(
        self,
        source: ModelSource,
        dtype: torch.dtype,
        device: torch.device,
        *,
        adapter: str | None = None,
        max_model_len: int | None = None,
        sequences: int = 64,
        memory_gib: float | None = None,
        quantization: Quantization = "none",
        crew: Crew = SOLO,
    ) -> None:
        """`sequences` and `memory_gib` bound vLLM only. Each rank of `crew` reads the weights."""
        self._dtype, self._crew = dtype, crew
        source = pin(source, _folder(source))
        self._library = crew.read(_empty, source)  # vLLM will replace its config's class
        self._config = crew.call(attrgetter("config"), self._library)
        self._context = _context(self._config, max_model_len)
        opened = crew.read(_opened, self._library, source, adapter, dtype, device)
        if device.type == "cuda" and _vllm_serves(self._config, crew.size):
            gib = memory_gib or torch.cuda.mem_get_info()[0] / 2**30 * _SHARE_OF_FREE_MEMORY
            sizes = self._context, sequences, gib
            self._engine = crew.keep(_vllm, source, dtype, quantization, *sizes, crew.world)
        elif quantization != "none":
            raise UserError(
                f"--quantization-method {quantization} needs vLLM on a GPU for a model that "
                "answers in text. Leave it out."
            )
        else:
            self._engine = crew.keep(_transformers, source, dtype, device)
        self.engine: StreamingEngine = self._engine
        if crew.size > 1:
            self.engine = cast(StreamingEngine, SplitEngine(crew, self._engine))
        self._adopt(opened)

    def read(self, source: ModelSource, adapter: str | None) -> Callable[[], None]:
        """Reads other weights into the host's memory, and returns what puts them in use."""
        config = type(self._config).from_pretrained(_folder(source))
        if _arithmetic(config.to_dict()) != _arithmetic(self._config.to_dict()):
            raise UserError(f"{source.path} has another config than the model that is loaded.")
        held = self._crew.read(_held, self._library, source, adapter, self._dtype)
        return lambda: self._adopt(held)

    def _adopt(self, opened: Opened) -> None:
        self.encoder = self._crew.call(_load, self._engine, opened)

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        """A bad question raises before any is answered, and leaves the reasoner usable."""
        if not questions:
            return []
        tokenizer = self.encoder.tokenizer
        stop_ids = tokenizer.stop_ids()
        completions = self.engine.generate(list(map(self.request, questions)), stop_ids)
        bodies = [[t for t in done.token_ids if t not in stop_ids] for done in completions]
        return [
            Answer(text, cut_off=done.token_ids[-1] not in stop_ids)
            for text, done in zip(tokenizer.decode(bodies), completions, strict=True)
        ]

    def request(self, question: Question) -> Request:
        token = max(question.sampling.logit_bias, default=0)
        if token >= self.encoder.tokenizer.vocab_size:
            raise UserError(f"{question.origin}: its logit_bias names {token}, which is no token.")
        batch = self.encoder.encode(Example(_prompt(question), {}, None, question.origin), key=0)
        (fields,) = batch.fetch(batch.rows).values()
        ids, media = fields["prompt_ids"].tolist(), fields.get("media")
        if (room := self._context - len(ids)) < 1:
            raise UserError(
                f"{question.origin}: its {len(ids)} tokens leave no room for an answer in a "
                f"context of {self._context}. Shorten it"
                + ", show smaller or fewer pictures" * bool(media)
                + ", or raise --max-model-len."
            )
        if media:  # vLLM caches pictures by this key, and a file may change between two calls
            content = b"".join(xxhash.xxh3_128_digest(t.tobytes()) for t in media.tensors.values())
            media = replace(media, key=xxhash.xxh3_128_hexdigest(content))
        limit = min(question.sampling.max_tokens, room)
        asked, words = question.sampling, self.encoder.tokenizer.vocab_size
        usable = {  # so that no logit overflows
            "temperature": asked.temperature * (asked.temperature >= _COLDEST),
            "repetition_penalty": max(asked.repetition_penalty, _COLDEST),
            "top_k": min(asked.top_k, words),
        }
        sampling = asked.model_copy(update=usable | {"max_tokens": limit})
        return Request(ids, sampling, seed_for(question.seed, "answer"), media)


def _prompt(question: Question) -> str | Messages:
    """As plain as it can be: text models take no parts, and base models no turns."""
    rate = {"fps": question.video_fps} if question.video_fps else {}
    messages = []
    for message in question.messages:
        content = message["content"]
        if isinstance(content, str) or all(part["type"] == "text" for part in content):
            content = text_of(message)
        else:
            content = [part | rate if part["type"] == "video" else part for part in content]
        messages.append(message | {"content": content})
    match messages:
        case [{"role": "user", "content": str(text)}]:
            return text
    return messages


def _context(config: Any, asked: int | None) -> int:
    own = getattr(config.get_text_config(), "max_position_embeddings", None)
    if asked is None:
        return min(own or MAX_DEFAULT_CONTEXT, MAX_DEFAULT_CONTEXT)
    if asked < 2:
        raise UserError(f"--max-model-len {asked} cannot hold a prompt and an answer. Raise it.")
    if own and asked > own:
        raise UserError(f"--max-model-len {asked} exceeds the model's context of {own}. Lower it.")
    return asked


def _arithmetic(config: dict[Any, Any]) -> dict[Any, Any]:
    """Without what only tells how and where it was saved."""
    return {
        key: _arithmetic(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("dtype", "transformers_version", "use_cache") and str(key)[0] != "_"
    }


def _folder(source: ModelSource) -> Path:
    return model_folder(source, weights=False, key=_CHECKPOINT)


def _empty(source: ModelSource) -> Any:
    return empty_model(_folder(source))


def _load(engine: StreamingEngine, opened: Opened) -> TokenEncoder:
    encoder, weights = opened
    engine.begin_sync()
    engine.load(weights)
    engine.end_sync()
    return encoder


def _held(library: Any, source: ModelSource, adapter: str | None, dtype: torch.dtype) -> Opened:
    encoder, lazy = _opened(library, source, adapter, dtype, torch.device("cpu"))
    require_finite_weights(weights := list(lazy), source.path)
    return encoder, weights


def _opened(
    library: Any, source: ModelSource, adapter: str | None, dtype: torch.dtype, device: torch.device
) -> Opened:
    folder = _folder(source)
    saved = adapter_folder(adapter, _ADAPTER) if adapter else None
    if saved and not (saved / CONFIG).is_file():  # by the user's name for it, not its copy's
        raise UserError(f"{_ADAPTER}: {adapter} is not a PEFT adapter: it has no {CONFIG}.")
    weights = _weights(library, folder, saved, dtype, device)
    media = remembered_media(saved, MediaSettings()) if saved else MediaSettings()
    model = ModelSettings(path=source.path, revision=source.revision, media=media)
    encoder = TokenEncoder(model, DataSettings(path="-"))
    model_folder(source, key=_CHECKPOINT)  # the long download comes after the checks
    return encoder, weights


def _weights(
    library: Any, folder: Path, saved: Path | None, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Checks the adapter at once. Then reads a tensor at a time, and folds the adapter in."""
    stored, names = StoredWeights(library, folder), list(weights_of(library))
    if saved is None:
        return ((name, stored.read(name).to(device, dtype)) for name in names)
    from cosmos_ray.models.adapter import Adapter  # PEFT takes seconds to import

    adapter = Adapter.saved(copy.deepcopy(library), saved, _ADAPTER)  # it rewrites the model

    def merged(name: str) -> Tensor:
        return adapter.merged(name, stored.read(name).to(device), own, dtype).to(dtype)

    def own(name: str) -> Tensor:
        return adapter.initial(name, slice(None), 0, stored.read).to(device)

    return ((name, merged(name)) for name in names)


def _vllm_serves(config: Any, ranks: int = 1) -> bool:
    if not extras.is_installed("vllm"):
        reason = f"vLLM is not installed (run `{extras.install_command('vllm')}`)"
    elif sees(config) and config.model_type not in GRID_TYPES + TILE_TYPES:
        reason = f"Images and video for {config.model_type} cannot be passed to vLLM"
    else:
        return True
    if ranks > 1:
        raise UserError(f"{reason}, and only vLLM takes --tensor-parallel-size {ranks}.")
    logging.getLogger(__name__).warning("%s, so Transformers answers, more slowly.", reason)
    return False


def _transformers(source: ModelSource, dtype: torch.dtype, device: torch.device) -> StreamingEngine:
    return TransformersEngine(_folder(source), dtype, device)


def _vllm(
    source: ModelSource,
    dtype: torch.dtype,
    quantization: Quantization,
    context: int,
    sequences: int,
    gib: float,  # the leader's choice, since all ranks need caches of one size
    world: World | None,
) -> StreamingEngine:
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
    if not 0 < gib < free:
        raise UserError(f"{_MEMORY} {gib:g} must be above 0 and below the {free:.1f} GiB now free.")
    settings = RolloutSettings(
        max_tokens=1,
        max_model_len=context,
        gpu_memory_utilization=gib / total,
        quantization=quantization,
    )
    keys = f"--max-model-len {context} with {_MEMORY} {gib:.1f}"
    memory_key = f"{_MEMORY}, if the card has room: {free:.1f} GiB are free"
    return VllmEngine(_folder(source), dtype, settings, sequences, keys, memory_key, world=world)
