import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertTokenizer,
)

from cosmos_ray.config.sampling import RewardSettings, RewardTerm
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import Example
from cosmos_ray.rewards.function import RewardFunction
from cosmos_ray.rewards.scorer import Candidates
from tests.rewards.support import groups_of_one, worker

TEXTS = ["7", "", "a b c 1 2 3", "4 2"]
PICTURED = [{"type": "image", "path": "/no/such.png"}, {"type": "text", "text": "3+4="}]


def write_classifier(folder, config, tokenizer):
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def decoder(tmp_path, tiny_model):
    config = AutoConfig.from_pretrained(tiny_model, num_labels=1)
    return write_classifier(tmp_path / "rm", config, AutoTokenizer.from_pretrained(tiny_model))


@pytest.fixture
def encoder(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"0123456789+=abc"]
    config = AutoConfig.for_model(
        "bert",
        vocab_size=len(words),
        hidden_size=24,
        intermediate_size=24,
        num_hidden_layers=1,
        initializer_range=0.3,
        id2label={0: "bad", 1: "good"},
    )
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    return write_classifier(tmp_path / "bert", config, tokenizer)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def term(folder, **args):
    return RewardTerm(function="model", args={"path": str(folder)} | args)


def scores(folder, prompt, texts, **args):
    reward = RewardFunction(term(folder, **args))
    reward.load(RewardSettings())
    return reward(Candidates(Example(prompt, {}, None, "row"), texts, [[1]] * len(texts)))


def stock_scores(folder, texts, device="cpu", dtype=torch.float32):
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer(t, return_tensors="pt").to(device)).logits.item() for t in texts]


@pytest.mark.parametrize("pad_id", [0, None])
@pytest.mark.parametrize("ending", [":", "<eos>"])
def test_batches_score_as_stock_transformers_does_singly(decoder, pad_id, ending):
    edit_config(decoder, pad_token_id=pad_id)
    template = "{% for m in messages %}{{ m.content }}" + ending + "{% endfor %}"
    (decoder / "chat_template.jinja").write_text(template)
    expected = stock_scores(decoder, [f"3+4={ending}{text}{ending}" for text in TEXTS])
    assert scores(decoder, "3+4=", TEXTS, batch_size=3) == pytest.approx(expected, abs=1e-5)


def test_media_are_left_out_and_an_opened_reply_is_continued(decoder):
    prompt = [{"role": "user", "content": PICTURED}, {"role": "assistant", "content": "c="}]
    assert scores(decoder, prompt, ["7"]) == pytest.approx(stock_scores(decoder, ["3+4=:c=7:"]))


def test_an_over_long_input_keeps_its_end(decoder):
    expected = stock_scores(decoder, ["=:12:", "1" * 255 + ":"])
    found = scores(decoder, "3+4=", ["12"], max_length=5) + scores(decoder, "3+4=", ["1" * 300])
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("label", ["good", 1])
def test_without_a_template_it_scores_a_pair_by_the_labels_probability(encoder, label):
    model = AutoModelForSequenceClassification.from_pretrained(encoder)
    pairs = [
        AutoTokenizer.from_pretrained(encoder)(["3+4="], [t], return_tensors="pt") for t in TEXTS
    ]
    expected = [model(**pair).logits.softmax(-1)[0, 1].item() for pair in pairs]
    assert scores(encoder, "3+4=", TEXTS, label=label) == pytest.approx(expected, abs=1e-5)


def test_a_missing_head_is_an_error_when_loading_and_the_check_reads_no_weights(decoder):
    weights = load_file(decoder / "model.safetensors")
    del weights["score.weight"]
    save_file(weights, decoder / "model.safetensors")
    with pytest.raises(UserError, match=r"no weights for score.weight"):
        scores(decoder, "3+4=", ["7"])
    (decoder / "model.safetensors").write_text("damaged")
    reward = RewardFunction(term(decoder))
    reward.check(Example("3+4=", {}, None, "row"))
    with pytest.raises(UserError, match="loading model failed"):
        reward.load(RewardSettings())


def test_mistakes_are_found_before_any_sampling(decoder, encoder, tiny_model, tmp_path):
    def refused(message, folder, **args):
        with pytest.raises(UserError, match=message):
            RewardFunction(term(folder, **args)).check(Example("3+4=", {}, None, "line 4"))

    refused("there is no folder", tmp_path / "nowhere")
    refused("is a LlamaForCausalLM", tiny_model)
    refused("args.label.*bad, good", encoder)
    refused("args.label.*bad, good", encoder, label="fine")
    refused("args.max_length=257.*256", decoder, max_length=257)
    refused("args.batch_size", decoder, batch_size=0)
    bare = shutil.copytree(encoder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    refused("has no tokenizer", bare, label="good")
    (decoder / "chat_template.jinja").write_text("{{ raise_exception('no system turn') }}")
    refused("line 4: no system turn", decoder)
    (decoder / "model.safetensors").rename(decoder / "pytorch_model.bin")
    refused("has no model.safetensors", decoder)
    edit_config(decoder, model_type="homemade", auto_map={"AutoConfig": "own.Config"})
    refused("needs no code of its own", decoder)


def test_a_visible_card_is_not_taken_unless_asked_for(decoder, monkeypatch):
    expected = stock_scores(decoder, ["3+4=:7:"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    reward = RewardFunction(term(decoder))
    reward.load(RewardSettings(gpu=False))
    monkeypatch.undo()
    assert reward._scorer._model.device.type == "cpu"
    assert reward(Candidates(Example("3+4=", {}, None, "row"), ["7"], [[1]])) == expected


@pytest.mark.runs
def test_the_worker_scores_groups_of_one_and_shows_a_prompts_text(decoder):
    batch = groups_of_one([{"role": "user", "content": PICTURED}], TEXTS)
    with worker(term(decoder)) as scorer:
        results = list(scorer.score(batch, 1, {0}).values())
    expected = stock_scores(decoder, [f"3+4=:{text}:" for text in TEXTS])
    assert [scored.reward for scored in results] == pytest.approx(expected, abs=1e-5)
    assert results[0].transcript.prompt == "3+4="


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", [True, False])
def test_it_runs_in_bfloat16_on_the_card_only_when_given_one(decoder, gpu):
    with worker(term(decoder), gpu=gpu) as scorer:
        results = scorer.score(groups_of_one("3+4=", TEXTS), 1, set())
    found = [scored.reward for scored in results.values()]
    where = ("cuda", torch.bfloat16) if gpu else ("cpu", torch.float32)
    expected = stock_scores(decoder, [f"3+4=:{text}:" for text in TEXTS], *where)
    assert found == pytest.approx(expected, abs=0.05 if gpu else 1e-5)
    assert (torch.tensor(found).bfloat16().tolist() == found) == gpu
