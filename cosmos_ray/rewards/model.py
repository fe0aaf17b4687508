"""The `model` reward. For text, a sequence classifier scores prompt and completion."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification
from transformers.tokenization_utils_base import LARGE_INTEGER

from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.errors import UserError
from cosmos_ray.rewards.model_input import ModelInput
from cosmos_ray.rewards.pretrained import Pretrained
from cosmos_ray.rewards.scorer import Candidates, Score, Scorer, in_batches


def reward_model(term: RewardTerm) -> Scorer:
    source = Pretrained(term)
    if source.is_a("ForSequenceClassification"):
        return TextModel(source)
    from cosmos_ray.rewards import picture_model  # which brings torchvision

    if source.is_a("ForImageClassification"):
        return picture_model.Classifier(source)
    if source.config.model_type in ("clip", "siglip"):
        return picture_model.Matcher(source)
    raise source.bad(
        f"is a {source.architecture}. Choose a reward model: a ...ForSequenceClassification for "
        "text, or for pictures a CLIP, a SigLIP or a ...ForImageClassification."
    )


class TextModel(Scorer):
    def __init__(self, source: Pretrained) -> None:
        source.check(unused={"frames"})
        self._source, self.batch_size = source, source.args.batch_size
        self._output, tokenizer = source.output_index(), source.tokenizer()
        self._input = ModelInput(tokenizer, self._max_length(tokenizer), source.where)
        self._pad_id = getattr(source.config.get_text_config(), "pad_token_id", None)

    def check(self, blank: Candidates) -> None:
        self._input.encode(blank.example, "")

    def load(self, settings: RewardSettings) -> None:
        kind = AutoModelForSequenceClassification
        self._model = self._source.load(kind, settings, torch.bfloat16)
        self._model.config.get_text_config().use_cache = False

    @torch.inference_mode()
    def score(self, groups: Sequence[Candidates]) -> list[Score]:
        scores: list[Score] = []
        for batch in in_batches(groups, self.batch_size):
            inputs = self._padded([self._input.encode(example, text) for example, text in batch])
            logits = self._model(**inputs).logits.float()
            scores += self._source.activate(logits)[:, self._output].tolist()
        return scores

    def _padded(self, rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        # A decoder scores its last token that is not the config's padding, whatever the mask says.
        pad_id = self._pad_id
        if pad_id is None or pad_id < 0:
            pad_id = min(set(range(len(rows) + 1)) - {row["input_ids"][-1] for row in rows})
            self._model.config.get_text_config().pad_token_id = pad_id
        rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
        return {
            name: pad_sequence(
                [torch.tensor(row[name]) for row in rows],
                batch_first=True,
                padding_value=pad_id if name == "input_ids" else 0,
            ).to(self._model.device)
            for name in rows[0]
        }

    def _max_length(self, tokenizer: Any) -> int | None:
        config = self._source.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", 0) or 0
        stated = [n for n in (positions, tokenizer.model_max_length) if 0 < n < LARGE_INTEGER]
        wanted = self._source.args.max_length
        if wanted and stated and wanted > stated[0]:
            raise UserError(
                f"{self._source.where}: args.max_length={wanted} is more than the model's "
                f"{stated[0]} positions. Lower it."
            )
        return wanted or min(stated, default=None)
