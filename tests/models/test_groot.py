import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.engines.actions import ActionSampler
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.groot import files
from cosmos_ray.models.policies.network import empty_policy, load_policy, stacked
from cosmos_ray.models.robots.transforms import commands_of, observation_of
from tests.groot import DROID, needs_lerobot, write_groot, write_small_files

CPU = torch.device("cpu")
LIBERO = "processor_kwargs.modality_configs.libero_sim"
STATE = [0.05, -0.3, 2.0, 2.3, 1.5, -0.2, 0.01, -0.05]  # the third and the last are outliers
ARM = {
    "domain_name": "my_arm",
    "raw_action_dim": 3,
    "action_chunk_size": 5,
    "num_steps": 3,
    "camera_keys": ["observation/wrist_image"],
    "action_offset": [1, 2, 0.5],
    "action_scale": [0.5, 0, 0.5],
}
OWN_STATE = {"state_keys": ["observation/state"], "state_dim": 8}
OWN_STATE |= {"state_offset": [0.5] * 8, "state_scale": [0, *[2] * 7]}


def runs(test):
    return pytest.mark.runs(needs_lerobot(test))


def slow(test):
    return pytest.mark.slow(needs_lerobot(test))


@pytest.fixture
def small(tmp_path):
    return write_small_files(tmp_path)


@pytest.fixture(scope="module")
def groot(tmp_path_factory):
    return write_groot(tmp_path_factory.mktemp("groot"))


@pytest.fixture
def copy(groot, tmp_path):
    return shutil.copytree(groot, tmp_path / "copy")


def edit(folder, name, changes):
    document = json.loads((folder / f"{name}.json").read_text())
    for path, value in changes.items():
        *parents, last = path.split(".")
        inner = document
        for key in parents:
            inner = inner[key]
        inner[last] = value
    (folder / f"{name}.json").write_text(json.dumps(document))


def rules_of(folder, **asked):
    return Conventions(**{"family": "groot"} | files.published(folder, asked) | asked)


def loaded(folder, dtype=torch.float32, **asked):
    return load_policy(folder, rules_of(folder, **asked), CPU, dtype)


def sent(prompt="Pick up the Bowl, please!", size=(64, 64), seed=0):
    front, wrist = np.random.default_rng(seed).integers(0, 256, (2, *size, 3), np.uint8)
    pictures = {"observation/image": front[::-1, ::-1], "observation/wrist_image": wrist}
    return pictures | {"observation/state": np.array(STATE), "prompt": prompt}


def mixed():
    return [sent(), sent("Go.", (48, 75), 1), sent("", (20, 20), 2)]


def commands(family, batch):
    rules = family.rules
    decisions = ActionSampler(family).act([observation_of(each, rules, 5) for each in batch])
    chunks = [family.finished(torch.from_numpy(each.actions)).numpy() for each in decisions]
    return [commands_of(chunk, each, rules) for chunk, each in zip(chunks, batch, strict=True)]


def inputs_of(family, batch):
    return stacked([family.read(observation_of(each, family.rules, 0)) for each in batch], CPU)


class Lerobot:
    """Its own loader, preprocessor and postprocessor, given nothing but the checkpoint."""

    def __init__(self, folder, tag="libero_sim", width=7):
        from lerobot.configs import FeatureType, PolicyFeature
        from lerobot.policies.groot import groot_n1_7, processor_groot
        from lerobot.policies.groot.configuration_groot import GrootConfig

        self.model = groot_n1_7.GR00TN17.from_pretrained(str(folder), dtype=torch.float32)
        config = GrootConfig(
            base_model_path=str(folder),
            embodiment_tag=tag,
            device="cpu",
            max_state_dim=12,
            max_action_dim=12,
            output_features={"action": PolicyFeature(FeatureType.ACTION, (width,))},
        )
        tokenizer = {"groot_n1_7_vlm_encode_v1": {"model_name": str(folder / "backbone")}}
        self.pre, self.post = processor_groot.make_groot_pre_post_processors_from_pretrained(
            config, str(folder), preprocessor_overrides=tokenizer
        )

    def inputs(self, told, **more):
        batch = {"observation.state": torch.tensor(STATE)[None], "task": [told["prompt"]]}
        for name in ("image", "wrist_image"):
            picture = torch.from_numpy(told[f"observation/{name}"].copy())
            batch[f"observation.images.{name}"] = picture.permute(2, 0, 1)[None]
        return {k: v for k, v in self.pre(batch | more).items() if isinstance(v, torch.Tensor)}

    def commands(self, told, noise):
        actions = self.model.get_action(self.inputs(told), noise=noise[None])["action_pred"]
        return self.post(actions)[0].numpy()


def assert_acts_like(family, theirs, batch):
    for told, ours in zip(batch, commands(family, batch), strict=True):
        state = theirs.inputs(told)["state"][0]  # which moves a tiny model's actions only a little
        torch.testing.assert_close(inputs_of(family, [told])["state"], state)
        if "libero" in family.rules.domain_name:
            ours[:, -1] = np.sign(ours[:, -1])  # all that the simulator takes of it
        np.testing.assert_allclose(ours, theirs.commands(told, family.noise(5)), atol=1e-4)


def test_libero_is_normalised_by_the_checkpoints_quantiles(small):
    rules = rules_of(small)
    assert (rules.domain_name, rules.action_normalization) == ("libero_sim", "quantile")
    assert (rules.action_chunk_size, rules.executed, rules.num_steps) == (16, 8, 4)
    assert (rules.fps, rules.image_height, rules.raw_action_dim, rules.state_dim) == (20, 256, 7, 8)
    state = observation_of(sent(), rules, 0).state
    np.testing.assert_allclose(state, [[0.5, -1, 3, -0.5, 0.5, 0, -0.5, -1.5]], atol=1e-6)
    actions = np.array([[1, -1, 0, 0.5, 0, -0.5, 1], [0, 0, 0, 0, 0, 0, -1]])
    expected = [[0.8, -0.8, 0.1, 0.08, 0, -0.15, -1], [0.1, 0, 0.1, 0.02, 0, 0, 1]]
    np.testing.assert_allclose(commands_of(actions, {}, rules), expected, atol=1e-6)


def test_the_checkpoint_chooses_extremes_over_quantiles(small):
    edit(small, "processor_config", {"processor_kwargs.use_percentiles": False})
    rules = rules_of(small)
    assert rules.action_normalization == "minmax"
    assert (rules.action_offset[0], rules.action_scale[0]) == pytest.approx((1.1, 2.7))


def test_a_base_model_and_a_new_robot_have_no_robots_conventions(tmp_path, small):
    general = {"action_chunk_size": 16, "num_steps": 4, "action_normalization": "quantile"}
    assert files.published(write_small_files(tmp_path / "base", base=True), {}) == general
    assert files.published(small, {"domain_name": "my_arm"}) == general


def test_the_domain_name_chooses_the_embodiment(small):
    alias = {"domain_name": "LIBERO"}
    assert files.published(small, alias) == files.published(small, {}) | alias
    assert rules_of(small, action_chunk_size=4).executed == 4
    with pytest.raises(UserError, match="relative actions"):
        files.published(small, {"domain_name": DROID})
    edit(small, "statistics", {"new_embodiment": {}})
    with pytest.raises(UserError, match=r"libero_sim, new_embodiment\. Name one"):
        files.published(small, {})


def test_a_state_that_the_checkpoint_excludes_is_not_asked_for(small):
    edit(small, "processor_config", {"processor_kwargs.exclude_state": True})
    assert not rules_of(small).state_rows


def test_only_groot_matches(tmp_path):
    assert not files.matches(tmp_path)
    (tmp_path / "config.json").write_text('{"type": "pi05"}')
    assert not files.matches(tmp_path)


def test_files_from_windows_or_in_the_trainers_folder_read_alike(small):
    clean = files.published(small, {})
    (small / "processor").mkdir()
    for file in list(small.glob("*.json")):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
        if file.name != "config.json":
            file.rename(small / "processor" / file.name)
    assert files.matches(small) and files.published(small, {}) == clean


SINES = {"processor_kwargs.apply_sincos_state_encoding": True}
SINES |= {f"{LIBERO}.state.sin_cos_embedding_keys": ["roll"]}
PER_STEP = {"q01": [[0], [0]], "q99": [[1], [1]]}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("config", {"model_type": "gr00t_n1_5"}, "only N1.7"),
        ("config", {"model_type": "Gr00tN1d6"}, "only N1.7"),
        ("config", {"model_type": None, "type": "groot"}, "lerobot's own layout"),
        ("config", {"action_horizon": "long"}, "config.json: action_horizon"),
        ("config", {"use_alternate_vl_dit": False}, "use_alternate_vl_dit"),
        ("processor_config", {"processor_kwargs": []}, "config.json: processor_kwargs"),
        ("processor_config", {"processor_kwargs.use_albumentations": False}, "albumentations"),
        ("processor_config", {LIBERO: {}}, "libero_sim.video: required"),
        ("processor_config", SINES, "sines and cosines"),
        ("processor_config", {f"{LIBERO}.action.mean_std_embedding_keys": ["x"]}, "deviation"),
        ("processor_config", {f"{LIBERO}.video.delta_indices": [-15, 0]}, "history of pictures"),
        ("processor_config", {f"{LIBERO}.state.delta_indices": [-1, 0]}, "history of states"),
        ("processor_config", {f"{LIBERO}.action.delta_indices": [0, 2]}, "skip steps"),
        ("statistics", {"libero_sim.action.x": PER_STEP}, "for each step"),
        ("statistics", {"libero_sim.action.x": {}}, "statistics.json: libero_sim.action.x"),
        ("statistics", {"libero_sim.state.y.q01": [0, 1]}, "state.y needs q01 and q99"),
        ("statistics", {"libero_sim.state.y.q99": [float("nan")]}, "finite"),
        ("statistics", {"libero_sim": None}, "statistics.json"),
    ],
)
def test_what_cannot_be_honoured_is_refused(small, name, changes, message):
    edit(small, name, changes)
    assert files.matches(small)
    with pytest.raises(UserError, match=message):
        files.published(small, {})


def test_broken_files_and_unknown_arguments_are_named(small):
    with pytest.raises(UserError, match=r"family_args\.crop: no such key"):
        files.published(small, {"family_args": {"crop": 1}})
    (small / "statistics.json").write_text("{")
    with pytest.raises(UserError, match=r"statistics\.json is not a JSON object"):
        files.published(small, {})
    (small / "statistics.json").unlink()
    with pytest.raises(UserError, match=r"There is no .*statistics\.json"):
        files.published(small, {})


@pytest.mark.runs
def test_reading_the_files_imports_no_model_code():
    code = f"import sys, {files.__name__}; assert not {{'torch', 'lerobot'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.runs
def test_without_lerobot_the_error_says_what_to_install(small, monkeypatch):
    monkeypatch.setitem(sys.modules, "lerobot.policies.groot.processor_groot", None)
    with pytest.raises(UserError, match=r"pip install --no-deps lerobot==0\.7\.1"):
        empty_policy(small, rules_of(small))


@pytest.mark.runs
@pytest.mark.parametrize(
    "asked",
    [{"action_chunk_size": 41}, {"history_length": 2}, {"action_normalization": "meanstd"}],
)
def test_conventions_that_do_not_fit_are_refused(small, asked):
    with pytest.raises(UserError, match=f"^{next(iter(asked))}: "):
        empty_policy(small, rules_of(small, **asked))


@runs
def test_each_row_of_a_mixed_batch_gets_lerobots_commands(groot):
    family = loaded(groot)
    assert_acts_like(family, Lerobot(groot), mixed())
    first, *others = commands(family, [sent(), sent("Drop it"), sent(seed=1)])
    assert all(abs(first - other).max() > 0.01 for other in others)  # or agreeing would be easy


@runs
def test_padding_changes_no_rows_features(groot):
    family = loaded(groot)
    together = family.features(family.condition(inputs_of(family, mixed())))
    alone = [family.features(family.condition(inputs_of(family, [each]))) for each in mixed()]
    assert together.shape == (3, family.feature_size)
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-4, rtol=0)


@runs
def test_the_flow_matching_loss_and_its_gradients_are_lerobots(groot, monkeypatch):
    family, theirs = loaded(groot), Lerobot(groot)
    actions = torch.rand(1, 16, 7, generator=torch.Generator().manual_seed(0))
    inputs, noise, t = theirs.inputs(sent(), action=actions), family.noise(1)[None], 0.6183
    monkeypatch.setattr("lerobot.policies.groot.groot_n1_7.sample_noise", lambda *_, **__: noise)
    theirs.model.action_head.sample_time = lambda *_, **__: torch.tensor([1 - t])
    expected = theirs.model.requires_grad_(True)(inputs)["loss"]
    family.library.requires_grad_(True)
    data, condition = inputs["action"], family.condition(inputs_of(family, [sent()]))
    velocity = family.velocity(t * noise + (1 - t) * data, torch.tensor([t]), condition)
    loss = family.actions(velocity - (noise - data)).square().mean()
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    ours = {name: each.grad for name, each in family.library.named_parameters()}
    gradients = {name: theirs.model.get_parameter(name).grad for name in ours}
    torch.testing.assert_close(ours, gradients, atol=1e-4, rtol=1e-3)
    frozen = empty_policy(groot, family.rules).library.named_parameters()
    assert {n for n, p in frozen if not p.requires_grad} == {n for n in ours if ours[n] is None}


@runs
def test_every_number_of_steps_hits_the_librarys_buckets(groot):
    family = empty_policy(groot, rules_of(groot))
    for steps in range(1, 1001):
        family.rules = family.rules.model_copy(update={"num_steps": steps})
        buckets = family._buckets(torch.tensor([t / 1000 for t in family.schedule(1).timesteps]))
        assert buckets.tolist() == [int(step / steps * 1000) for step in range(steps)]


@runs
def test_bfloat16_stays_near_and_calls_each_block_once(groot):
    exact, family, called = loaded(groot), loaded(groot, torch.bfloat16), []
    for block in family.blocks():
        block.register_forward_pre_hook(lambda block, _: called.append(block))
    x, t = torch.stack([exact.noise(seed) for seed in range(3)]), torch.tensor([1, 0.5, 0.25])
    ours, expected = (
        each.velocity(x, t, each.condition(inputs_of(each, mixed()))) for each in (family, exact)
    )
    assert called == family.blocks() and ours.dtype == torch.float32
    assert (ours - expected).norm() < 0.05 * expected.norm()


@runs
def test_weights_that_do_not_fit_are_errors(copy):
    file, key = copy / "model-00002-of-00002.safetensors", "action_head.vlln.bias"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    for message, broken in {
        f"lack {key}": {name: each for name, each in tensors.items() if name != key},
        "have action_head.extra": tensors | {"action_head.extra": torch.ones(1)},
        rf"{key} has the shape \[3\]": tensors | {key: torch.ones(3)},
    }.items():
        save_file(broken, file)
        with pytest.raises(UserError, match=message):
            loaded(copy)


@runs
@pytest.mark.parametrize(
    ("asked", "tag"),
    [
        ({}, "libero_sim"),
        ({"gripper": "same", "action_offset": [0.1] * 7, "action_scale": [1] * 7}, "libero_sim"),
        (ARM | OWN_STATE | {"gripper": "inverted"}, "new_embodiment"),
        (ARM | {"family_args": {"letterbox": True}}, "new_embodiment"),
    ],
)
def test_an_export_acts_the_same_here_and_in_lerobot(groot, tmp_path, asked, tag):
    family, batch = loaded(groot, **asked), mixed()[:2]
    for file in groot.glob("model*"):
        shutil.copy(file, tmp_path)
    family.save_assets(tmp_path)
    assert {file.suffix for file in (tmp_path / "backbone").iterdir()} == {".json"}
    assert_acts_like(family, Lerobot(tmp_path, tag, family.rules.raw_action_dim), batch)
    edit(tmp_path, "config", {"model_name": str(tmp_path / "gone")})
    for rules in (family.rules, rules_of(tmp_path)):
        again = load_policy(tmp_path, rules, CPU, torch.float32)
        for ours, expected in zip(commands(again, batch), commands(family, batch), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-4)


@slow
def test_the_tied_head_may_be_left_out(groot, copy):
    file = copy / "model-00001-of-00002.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "lm_head" not in k}, file)
    np.testing.assert_array_equal(*(commands(loaded(each), [sent()]) for each in (copy, groot)))


@slow
def test_the_backbone_is_found_elsewhere_or_missed_clearly(groot, copy):
    elsewhere = (copy / "backbone").rename(copy.parent / "elsewhere")
    loaded(copy)  # by its model_name
    edit(copy, "config", {"model_name": str(copy / "gone")})
    with pytest.raises(UserError, match=r"model_name in .*family_args\.backbone"):
        loaded(copy)
    asked = {"family_args": {"backbone": str(elsewhere)}}
    loaded(copy, **asked)
    for name in ("tokenizer.json", "chat_template.jinja", "preprocessor_config.json"):
        (elsewhere / name).unlink()
        with pytest.raises(UserError, match="elsewhere"):
            loaded(copy, **asked)


@slow
def test_raw_prompts_and_unclipped_states_follow_the_checkpoint(copy):
    changes = {"formalize_language": False, "clip_outliers": False, "crop_fraction": None}
    edit(copy, "processor_config", {f"processor_kwargs.{k}": v for k, v in changes.items()})
    assert_acts_like(family := loaded(copy), Lerobot(copy), mixed())
    with pytest.raises(UserError, match=r"^prompt: "):
        commands(family, [sent("<|image_pad|>")])


@slow
def test_the_published_shape_builds_without_weights(copy):
    from lerobot.policies.groot.groot_n1_7 import _cosmos_reason2_qwen3_vl_config

    backbone = _cosmos_reason2_qwen3_vl_config()
    backbone.image_token_id = 5  # as the tiny tokenizer has it
    backbone.save_pretrained(copy / "backbone")
    (copy / "config.json").write_text('{"model_type": "Gr00tN1d7", "use_flash_attention": true}')
    family = empty_policy(copy, rules_of(copy))
    assert all(each.is_meta for each in family.library.parameters())
    # The published index counts the first, and its shards hold the second: the tied head too.
    assert sum(each.numel() for each in family.library.parameters()) == 3_144_016_000
    assert sum(each.numel() for each in family.library.state_dict().values()) == 3_455_180_928
    assert (family.shape, len(family.blocks())) == ((40, 132), 24 + 16 + 4 + 32)
