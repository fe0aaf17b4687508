"""From pictures and a task to the backbone's tokens and patches, as NVIDIA evaluates."""

import re
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from torch import Tensor
from transformers import AutoTokenizer, Qwen2VLImageProcessor, Qwen3VLConfig

from cosmos_ray.config.sections import ModelSource
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.base import Inputs
from cosmos_ray.models.policies.groot.layout import CONFIG, Arguments, Layout
from cosmos_ray.models.source import is_local, model_folder, read_json
from cosmos_ray.protocols.policy import Observation

BACKBONE = "backbone"  # the folder of an export that has the backbone's config and tokenizer
_NO_TASK = "Perform the task."  # lerobot's words


class Reader:
    def __init__(self, layout: Layout, arguments: Arguments) -> None:
        self._settings, letterbox = layout.processing, arguments.letterbox
        self._letterbox = self._settings.letter_box_transform if letterbox is None else letterbox
        self.folder = _backbone_folder(layout, arguments)
        if (kind := read_json(self.folder / CONFIG).get("model_type")) != "qwen3_vl":
            raise UserError(f"GR00T's backbone is a qwen3_vl, but {self.folder} has a {kind}.")
        try:
            self._config = Qwen3VLConfig.from_pretrained(self.folder)
            self._tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
            self._images = Qwen2VLImageProcessor.from_pretrained(self.folder)
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise UserError(f"Cannot load GR00T's backbone from {self.folder}: {reason}") from None
        if not self._tokenizer.chat_template or self._tokens("", 1).count(self.image_token) != 1:
            raise UserError(f"{self.folder} lacks a tokenizer whose chat template shows pictures.")

    @property
    def image_token(self) -> int:
        return self._config.image_token_id

    def read(self, observation: Observation) -> Inputs:
        """The pictures lie end to end, since those of other rows may have other sizes."""
        pictures, task = [*map(self._fitted, observation.images)], observation.prompt or _NO_TASK
        if self._settings.formalize_language:
            task = re.sub(r"[^\w\s]", "", task.lower())
        tokens = np.array(self._tokens(task, len(pictures)), np.int32)
        if (marks := tokens == self.image_token).sum() != len(pictures):
            raise UserError("prompt: it has the token that stands for a picture. Remove that.")
        sizes, repeats = [each.shape[:2] for each in pictures], np.ones(len(tokens), int)
        patches = [self._images.get_number_of_image_patches(*size, {}) for size in sizes]
        repeats[marks] = np.array(patches) // self._images.merge_size**2
        return {
            "tokens": tokens.repeat(repeats),
            "length": np.array(repeats.sum()),
            "pictures": np.concatenate([each.ravel() for each in pictures]),
            "sizes": np.array(sizes),
        }

    def patches(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of all rows' pictures, made on their device."""
        pictures = []
        for row, sizes in zip(inputs["pictures"], inputs["sizes"].tolist(), strict=True):
            for height, width in filter(all, sizes):
                picture, row = row.tensor_split([height * width * 3])
                pictures.append(picture.view(height, width, 3).permute(2, 0, 1))
        made = self._images(pictures, return_tensors="pt", input_data_format="channels_first")
        return {name: each.to(inputs["pictures"].device) for name, each in made.items()}

    def save(self, target: Path) -> None:
        self._config.save_pretrained(target / BACKBONE)
        self._images.save_pretrained(target / BACKBONE)
        # JSON alone, which is what comes of a remote checkpoint before its weights.
        self._tokenizer.save_pretrained(target / BACKBONE, save_jinja_files=False)

    def _tokens(self, task: str, pictures: int) -> list[int]:
        content: list[Any] = [{"type": "image"}] * pictures + [{"type": "text", "text": task}]
        chat = [{"role": "user", "content": content}]
        return self._tokenizer(self._tokenizer.apply_chat_template(chat, tokenize=False)).input_ids

    def _fitted(self, picture: np.ndarray) -> np.ndarray:
        if self._letterbox:
            gaps = [max(picture.shape[:2]) - side for side in picture.shape[:2]]
            picture = np.pad(picture, [*((gap // 2, gap - gap // 2) for gap in gaps), (0, 0)])
        picture = self._resized(picture)
        height, width = (max(int(side * self._settings.crop), 1) for side in picture.shape[:2])
        top, left = (picture.shape[0] - height) // 2, (picture.shape[1] - width) // 2
        return self._resized(picture[top : top + height, left : left + width])

    def _resized(self, picture: np.ndarray) -> np.ndarray:
        factor = self._settings.edge / min(picture.shape[:2])
        size = [round(side * factor) for side in picture.shape[1::-1]]
        return cv2.resize(np.ascontiguousarray(picture), size, interpolation=cv2.INTER_AREA)


def _backbone_folder(layout: Layout, arguments: Arguments) -> Path:
    if (layout.folder / BACKBONE / CONFIG).is_file():
        return layout.folder / BACKBONE
    if arguments.backbone:
        return model_folder(ModelSource(path=arguments.backbone), False, "family_args.backbone")
    name, revision = layout.config.model_name, layout.config.model_revision
    source = ModelSource(path=name, revision=None if is_local(ModelSource(path=name)) else revision)
    try:
        return model_folder(source, False, f"model_name in {layout.path(CONFIG)}")
    except UserError as error:
        raise UserError(
            f"{error} GR00T needs only its config and tokenizer: family_args.backbone can name "
            "another place that has them."
        ) from None
