"""A checkpoint's parts in Diffusers' classes, each fetched and loaded when it is first used."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import torch
from transformers import AutoTokenizer

from cosmos_ray.errors import UserError
from cosmos_ray.models.cosmos3.card import Card, fetch_part
from cosmos_ray.models.cosmos3.fast import in_fp8
from cosmos_ray.models.cosmos3.library import blank_transformer
from cosmos_ray.models.cosmos3.pixel_codec import PixelCodec
from cosmos_ray.models.cosmos3.shards import Share, read_share
from cosmos_ray.models.source import TOKENIZER_FILES, model_files
from cosmos_ray.models.stored import require_finite_weights


class Parts:
    def __init__(
        self,
        card: Card,
        dtype: torch.dtype,
        device: torch.device,
        adapter: str | None = None,
        tiled: bool = False,
        fp8: bool = False,
    ) -> None:
        self._tiled, self._fp8 = tiled, fp8
        self.card, self.device, self._dtype, self._adapter = card, device, dtype, adapter
        diffusers.utils.logging.disable_progress_bar()
        diffusers.utils.logging.set_verbosity_error()
        warnings.filterwarnings("ignore", "`torch.nn.utils.weight_norm` is deprecated")

    @cached_property
    def transformer(self) -> Any:
        """On the host, mapped from its files: a weight that is never used is never read."""
        library, read = blank_transformer(self._folder(), self._dtype, self._adapter, held=True)
        for name, parameter in library.named_parameters():
            parameter.data = read(name, slice(None))
        if self._fp8:
            in_fp8(library, self.device, "--quantization-method")
        return library

    @cached_property
    def vae(self) -> Any:
        if self.card.has_pixel_codec:
            return PixelCodec(self.card.vae).to(self.device)
        vae = self._load("vae", diffusers.AutoencoderKLWan).to(self.device)
        if self._tiled:
            vae.enable_tiling()
        return vae

    @cached_property
    def sound(self) -> Any:
        return self._load("sound_tokenizer", diffusers.Cosmos3AVAEAudioTokenizer).to(self.device)

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_of(self.card)

    @property
    def codecs(self) -> list[Any]:
        return [self.vae, self.sound] if self.card.transformer["sound_gen"] else [self.vae]

    def share(self, shard: int, shards: int, checked: bool) -> Share:
        """In place of `transformer`, for a rank that holds only some rows of each block."""
        share = read_share(self._folder(), self._dtype, self._adapter, shard, shards)
        if checked:
            whole = [pair for pair in share.library.named_parameters() if not pair[1].is_meta]
            require_finite_weights([*whole, *share.rows.items()], self.card.source.path)
        return share

    def let_go_of_files(self, parts: Sequence[Any], offloaded: bool) -> None:
        """Checks the weights, and copies those that would stay mapped from their files."""
        on_host = offloaded or self.device.type == "cpu"
        for part in parts:
            require_finite_weights(part.named_parameters(), self.card.source.path)
            for name, weight in part.named_parameters():
                if on_host or name.startswith("embed_tokens"):
                    weight.data = weight.data.clone()

    def _folder(self) -> Path:
        return fetch_part(self.card, "transformer") / "transformer"

    def _load(self, part: str, kind: Any) -> Any:
        folder = fetch_part(self.card, part)
        try:
            model, report = kind.from_pretrained(
                folder / part, dtype=self._dtype, use_safetensors=True, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise UserError(f"{self.card.key}: cannot load {folder / part}: {reason}") from None
        if lacking := sorted(report["missing_keys"]):
            raise UserError(f"{self.card.key}: the weights in {folder / part} lack {lacking[0]}.")
        return model


def tokenizer_of(card: Card) -> Any:
    names = [f"text_tokenizer/{name}" for name in TOKENIZER_FILES]
    folder = model_files(card.source, names, card.key) / "text_tokenizer"
    try:
        if not folder.is_dir():
            raise OSError("there is no such folder")
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"{card.key}: cannot load {folder}: {str(error).splitlines()[0]}") from None
