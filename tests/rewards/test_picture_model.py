import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Example
from cosmos_ray.rewards.function import RewardFunction
from cosmos_ray.rewards.scorer import Candidates
from tests.rewards.support import clips, scores_of, worker

VIDEO = np.random.default_rng(0).integers(0, 256, (9, 3, 5, 3), np.uint8).repeat(4, 1).repeat(4, 2)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2}
EYES = TOWER | {"image_size": 8, "patch_size": 4}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """The weights and the processor lie apart, as on PickScore's card."""
    folder, letters = tmp_path_factory.mktemp("clip"), "abcdefghijklmnopqrstuvwxyz"
    words = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    text = {"vocab_size": 54, "max_position_embeddings": 12, "bos_token_id": 52, "eos_token_id": 53}
    config = transformers.CLIPConfig(text_config=TOWER | text, vision_config=EYES)
    torch.manual_seed(0)
    transformers.CLIPModel(config).save_pretrained(folder / "model")
    transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8),
        transformers.CLIPTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[]),
    ).save_pretrained(folder / "processor")
    return {"path": str(folder / "model"), "processor": str(folder / "processor")}


def term(**args):
    return RewardTerm(function="model", args=args)


def pickscore(clip, prompt, frames):
    """The formula on its model card."""
    processor = transformers.AutoProcessor.from_pretrained(clip["processor"])
    model = transformers.AutoModel.from_pretrained(clip["path"])
    options = {"padding": True, "truncation": True, "max_length": 12, "return_tensors": "pt"}
    pixels = processor(images=list(map(Image.fromarray, frames)), return_tensors="pt")
    seen = model.get_image_features(**pixels).pooler_output
    said = model.get_text_features(**processor(text=prompt, **options)).pooler_output
    seen, said = (each / each.norm(dim=-1, keepdim=True) for each in (seen, said))
    return (model.logit_scale.exp() * said @ seen.T)[0].tolist()


def test_clip_scores_as_pickscore_s_formula_and_a_video_by_its_mean(clip):
    long = "a very long prompt that is cut"
    groups = [
        Candidates(Example("a cat", {}, None, "row"), videos=[VIDEO[:1], VIDEO[1:2]]),
        Candidates(Example(long, {}, None, "row"), videos=[VIDEO, VIDEO[:1, :8]]),
    ]
    reward = RewardFunction(term(**clip, batch_size=4, frames=3))
    reward.load(RewardSettings())
    expected = pickscore(clip, "a cat", VIDEO[:2])
    expected += [
        np.mean(pickscore(clip, long, VIDEO[[1, 4, 7]])),
        *pickscore(clip, long, VIDEO[:1, :8]),
    ]
    assert reward(*groups) == pytest.approx(expected, abs=1e-4) and np.ptp(expected) > 0.1


def test_a_classifier_gives_its_label_s_probability(tmp_path):
    torch.manual_seed(0)
    config = transformers.ViTConfig(**EYES, num_labels=30, initializer_range=0.3)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=8).save_pretrained(tmp_path)
    stock = transformers.pipeline("image-classification", str(tmp_path), device="cpu", top_k=30)
    ranked = stock(list(map(Image.fromarray, VIDEO[:2])))
    expected = [each["score"] for ranks in ranked for each in ranks if each["label"] == "LABEL_7"]
    found = scores_of(term(path=str(tmp_path), label="LABEL_7"), [VIDEO[:1], VIDEO[1:2]])
    assert found == pytest.approx(expected, rel=1e-4)
    with pytest.raises(
        UserError, match=r"LABEL_19, and more in config.json. Did you mean LABEL_25"
    ):
        RewardFunction(term(path=str(tmp_path), label="LABEL25"))


def test_mistakes_are_found_before_any_sampling(clip, tmp_path):
    def refused(message, frames=1, **args):
        with pytest.raises(UserError, match=message):
            RewardFunction(term(**clip | args)).check(Example("a", {}, None, "row"), frames)

    refused("scores pictures or videos, and these samples are text", frames=0)
    refused("args.label has no effect on a CLIPModel", label="cat")
    refused("has no image processor.*args.processor", processor=None)
    refused("args.processor: there is no folder", processor=str(tmp_path / "nowhere"))
    shutil.copy(f"{clip['processor']}/processor_config.json", tmp_path)
    shutil.copy(f"{clip['path']}/config.json", tmp_path)
    refused("args.processor: .* has no tokenizer", processor=str(tmp_path))


@pytest.mark.gpu
def test_it_runs_on_the_card(clip):
    with worker(term(**clip), gpu=True) as scorer:
        scored = scorer.score(clips("a cat", list(VIDEO[:, None])), 1, set())
    found, expected = [each.reward for each in scored.values()], pickscore(clip, "a cat", VIDEO)
    assert found == pytest.approx(expected, abs=0.05) and found != pytest.approx(expected, abs=1e-5)


def shape(kind, colour):
    picture = Image.new("RGB", (96, 96), "white")
    getattr(ImageDraw.Draw(picture), kind)((20, 20, 76, 76), colour)
    return picture


@pytest.mark.slow
def test_real_siglip_finds_the_prompted_shape_and_colour():
    name = "google/siglip-base-patch16-224"
    pictures = [shape(k, c) for k in ("ellipse", "rectangle") for c in ("red", "blue")]
    with worker(term(path=name), timeout_s=300) as scorer:
        batch = clips("A blue circle.", [np.asarray(each)[None] for each in pictures])
        found = [each.reward for each in scorer.score(batch, 1, set()).values()]
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt")
    inputs["input_ids"] = torch.tensor([[262, 266, 1712, 5372] + [1] * 60])  # by SentencePiece
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**inputs).logits_per_text[0]
    assert found == pytest.approx(expected.tolist(), abs=1e-3) and np.argmax(found) == 1


@pytest.mark.slow
def test_a_real_classifier_scores_as_the_stock_pipeline():
    name, picture = "microsoft/resnet-50", shape("ellipse", "orange")
    best = transformers.pipeline("image-classification", name, device="cpu")(picture)[0]
    found = scores_of(term(path=name, label=best["label"]), [np.asarray(picture)[None]])
    assert found == pytest.approx([best["score"]], rel=1e-3)
