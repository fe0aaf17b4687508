import functools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers import PI05ForConditionalGeneration, PI05Processor
from transformers.convert_slow_tokenizer import import_protobuf

from cosmos_ray.config.conventions import Conventions
from cosmos_ray.engines.actions import ActionSampler
from cosmos_ray.errors import UserError
from cosmos_ray.models.policies.network import empty_policy, load_policy, stacked
from cosmos_ray.models.policies.pi05 import files
from cosmos_ray.models.policies.pi05.pictures import fitted
from cosmos_ray.models.robots.transforms import commands_of, observation_of
from cosmos_ray.protocols.policy import Observation
from tests import pi05
from tests.pi05 import CHUNK, LAYOUTS, SIDE, STATISTICS

CPU = torch.device("cpu")
NORM_STATS = "physical-intelligence/libero/norm_stats.json"
NORMALIZER = "policy_preprocessor_step_3_normalizer_processor.safetensors"
STATE = [0.05, 0.0, 1.3, 1.0, -0.15, 0.0, 0.01, -0.02]
OTHER_ROBOT = {
    "domain_name": "arm",
    "camera_keys": ("observation.images.top",),
    "action_chunk_size": 4,
    "action_steps": 2,
    "raw_action_dim": 2,
    "action_normalization": "meanstd",
    "action_offset": (1.0, -2.0),
    "action_scale": (0.5, 3.0),
    "state_dim": 3,
    "state_offset": (0.1, 0.2, 0.3),
    "state_scale": (1.0, 2.0, 4.0),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda layout: pi05.write_pi05(tmp_path_factory.mktemp(layout), layout))


@pytest.fixture
def copied(written, tmp_path):
    return lambda layout: shutil.copytree(written(layout), tmp_path / layout)


@pytest.fixture(scope="module")
def policy(written):
    return functools.cache(lambda layout: loaded(written(layout)))


def rules_of(folder, **asked):
    found = files.published(folder, asked)
    arguments = found["family_args"] | asked.get("family_args", {})
    return Conventions(**found | asked | {"family": "pi05", "family_args": arguments})


def loaded(folder, dtype=torch.float32, **asked):
    return load_policy(folder, rules_of(folder, **asked), CPU, dtype)


def edit(file, change):
    values = json.loads(file.read_text())
    change(values)
    file.write_text(json.dumps(values))


def picture(seed, shape=(SIDE, SIDE)):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def sent(seed=0, prompt="put the_bowl away", shape=(SIDE, SIDE)):
    return {
        "observation/image": picture(seed, shape),
        "observation/wrist_image": picture(seed + 100, shape),
        "observation/state": np.array(STATE) + 0.003 * (seed + 1),
        "prompt": prompt,
    }


def observations(family, **options):
    rows = [sent(0, **options), sent(1, "open the top drawer of the cabinet and wait", **options)]
    return [observation_of(row, family.rules, seed) for seed, row in enumerate(rows)]


def acted(family, rows):
    return np.stack([each.actions for each in ActionSampler(family).act(rows)])


def inputs_of(family):
    return stacked([family.read(each) for each in observations(family)], CPU)


def text_of(family, observation):
    row = family.read(observation)
    pieces = pi05.tokenizer().convert_ids_to_tokens(row["tokens"][row["mask"]].tolist())
    return "".join(pieces).replace("▁", " ")


def exported(family, target):
    target.mkdir()
    shutil.copyfile(family.folder / "model.safetensors", target / "model.safetensors")
    family.save_assets(target)
    return target


def test_actions_and_loss_equal_those_of_stock_transformers(written, policy):
    folder, family = written("transformers"), policy("transformers")
    model = PI05ForConditionalGeneration.from_pretrained(folder)
    rows, commands = observations(family, shape=(40, 40)), torch.rand(2, CHUNK, 7)
    batch = PI05Processor.from_pretrained(folder)(
        images=[list(each.images) for each in rows],
        text=[each.prompt for each in rows],
        state=np.stack([sent(seed)["observation/state"] for seed in range(2)]),
        actions=commands,
    )
    actions, noise = batch.pop("actions"), torch.stack([family.noise(seed) for seed in range(2)])
    expected = model.sample_actions(**batch, noise=noise)
    np.testing.assert_allclose(acted(family, rows), expected[..., :7], atol=1e-4)

    t = torch.tensor([0.2, 0.9])
    x = actions.lerp(noise, t[:, None, None])
    condition = family.condition(stacked([family.read(each) for each in rows], CPU))
    loss = (family.velocity(x, t, condition) - (noise - actions)).square().mean()
    torch.testing.assert_close(loss, model(**batch, actions=actions, noise=noise, timestep=t).loss)
    np.testing.assert_allclose(
        commands_of(actions[0, :, :7].numpy(), {}, family.rules), commands[0], 0, 1e-6
    )


def test_layouts_with_one_prompt_act_alike(policy):
    rows = observations(policy("lerobot"))
    np.testing.assert_array_equal(
        acted(policy("lerobot"), rows), acted(policy("transformers"), rows)
    )
    renamed = policy("openpi").library.state_dict()
    torch.testing.assert_close(renamed, policy("lerobot").library.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fixed_observation_is_normalised_by_the_checkpoints_quantiles(written, layout):
    rules = rules_of(written(layout))
    assert (rules.domain_name, rules.image_height, rules.action_chunk_size) == (
        "libero",
        256,
        CHUNK,
    )
    seen = observation_of(sent() | {"observation/state": STATE}, rules, 0)
    np.testing.assert_allclose(seen.state, [[0.5, 0, 1, -14 / 9, 0, 5 / 17, -0.5, 0]], atol=1e-4)
    commands = commands_of(np.array([[-1, 0, 0.5, 1, 0, 2, -1.0]]), {}, rules)
    np.testing.assert_allclose(commands, [[-0.7, 0, 0.45, 0.15, 0.025, 0.55, -1]], atol=1e-5)


def test_openpi_adds_its_epsilon_and_may_have_measured_padding(copied):
    folder = copied("openpi")
    padded = {a: {b: (c + [0] * 32)[:32] for b, c in d.items()} for a, d in STATISTICS.items()}
    text = json.dumps({"norm_stats": padded}, indent=1).replace("\n", "\r\n")
    (folder / NORM_STATS).write_text(text, "utf-8-sig")
    for name in ("config.json", "model.safetensors"):
        (folder / name).unlink()
    assert files.matches(folder)
    rules = rules_of(folder)
    assert (rules.raw_action_dim, rules.state_dim) == (7, 8)
    assert (rules.action_chunk_size, rules.action_steps, rules.num_steps) == (10, 5, 10)
    assert rules.state_scale[-1] == pytest.approx(0.0200005, abs=1e-12)
    assert rules_of(folder, action_normalization="meanstd").action_scale[0] == 0.3 + 1e-6
    assert rules_of(folder, action_chunk_size=3).action_steps == 3


def test_prompts(written, policy):
    state = np.array([[9] * 4, [-1.5, -1, 0, 1]], np.float32)
    seen = Observation((picture(0),) * 2, state, " put_the\n<eos> ", 0)
    assert text_of(policy("openpi"), seen) == "<bos>put the <eos>\n"
    assert 1 not in policy("openpi").read(seen)["tokens"]
    spelled = "<bos>Task: put the <eos>, State: -1 0 128 255;\nAction: "
    assert text_of(policy("lerobot"), seen) == spelled
    stateless = Observation(seen.images, state[:0], "go", 0)
    assert text_of(policy("transformers"), stateless) == "<bos>Task: go;\nAction: "
    long = policy("openpi").read(Observation(seen.images, state, "x" * 500, 0))
    assert (long["mask"].sum(), len(long["tokens"])) == (200, 208)


@pytest.mark.parametrize("shape", [(256, 256), (45, 80), (33, 20)])
def test_pictures_are_fitted_as_each_library_does(written, shape):
    image, layouts = picture(0, shape), {n: files.layout_of(written(n)) for n in LAYOUTS}
    stock = PI05Processor.from_pretrained(written("transformers")).image_processor
    expected = (stock(image, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0) + 1) * 127.5
    np.testing.assert_allclose(fitted(image, SIDE, layouts["transformers"]), expected, atol=0.501)
    tools = pytest.importorskip("openpi_client.image_tools")
    expected = tools.resize_with_pad(image, SIDE, SIDE)
    np.testing.assert_array_equal(fitted(image, SIDE, layouts["openpi"]), expected)


def test_rows_do_not_affect_each_other(policy):
    family = policy("openpi")
    rows = observations(family)
    assert len({len(family.read(each)["tokens"]) for each in rows}) == 2
    np.testing.assert_allclose(acted(family, rows)[:1], acted(family, rows[:1]), atol=1e-5)
    alone = family.condition(stacked([family.read(rows[0])], CPU))
    together = family.features(family.condition(inputs_of(family)))
    torch.testing.assert_close(together[:1], family.features(alone))


def test_gradients_reach_the_vlm_and_survive_recomputation(written):
    family, x, t = loaded(written("openpi")), torch.ones(2, CHUNK, 32), torch.tensor([0.3, 1.0])
    weights = dict(family.library.requires_grad_(True).named_parameters())

    def gradients():
        condition = family.condition(inputs_of(family))
        first, second = (family.velocity(x, t, condition) for _ in range(2))
        assert first.equal(second) and not first.equal(family.velocity(x, t / 2, condition))
        loss = (first * second).sum() + family.features(condition).square().sum()
        return torch.autograd.grad(loss, list(weights.values()))

    plain = gradients()
    assert all(each.any() for name, each in zip(weights, plain, strict=True) if "bias" not in name)
    for block in family.blocks():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    torch.testing.assert_close(gradients(), plain)


class Recordable(TorchDispatchMode):
    """Refuses what waits for a card or copies to it."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        refused = ("_local_scalar_dense", "nonzero", "lift_fresh", "masked_select", "is_nonzero")
        assert function.__name__.split(".")[0] not in (*refused, "equal", "index", "index_put_")
        return function(*arguments, **(options or {}))


def test_bfloat16_is_close_and_can_be_recorded(written, policy):
    exact, rough = policy("openpi"), loaded(written("openpi"), torch.bfloat16)
    inputs, x, t = inputs_of(exact), torch.ones(2, CHUNK, 32), torch.tensor([0.333, 0.777])
    with Recordable():
        velocity = rough.velocity(x, t, rough.condition(inputs))
    torch.testing.assert_close(
        velocity, exact.velocity(x, t, exact.condition(inputs)), rtol=0, atol=0.1
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("time_mlp_in.bias"), "lack embed_action_time.time_mlp_in.bias"),
        (lambda w: w.update(lora_a=torch.ones(1)), "have lora_a, unknown to pi05"),
        (lambda w: w.update({"time_mlp_in.bias": torch.ones(3)}), r"has the shape \[3\]"),
        (lambda w: w["time_mlp_in.bias"].fill_(torch.nan), "time_mlp_in.bias holds NaN"),
        (lambda w: (w.clear(), w.update({"state_proj.bias": torch.ones(1)})), "holds pi0"),
    ],
)
def test_weights_that_do_not_fit_are_errors(copied, change, message):
    file = copied("openpi") / "model.safetensors"
    change(weights := {name: each.clone() for name, each in load_file(file).items()})
    save_file(weights, file)
    with pytest.raises(UserError, match=message):
        loaded(file.parent)


def _actions(values):
    return values["norm_stats"]["actions"]


@pytest.mark.parametrize(
    ("layout", "name", "change", "message"),
    [
        ("lerobot", "config.json", lambda c: c.update(type="pi0"), "holds pi0"),
        ("lerobot", "config.json", lambda c: c.update(use_relative_actions=True), "use_relative"),
        ("lerobot", "config.json", lambda c: c.update(chunk_size="x"), "config.json is malformed"),
        (
            "lerobot",
            "policy_preprocessor.json",
            lambda c: c["steps"][2]["config"].update(enabled=True),
            "the step relative_actions_processor",
        ),
        (
            "lerobot",
            "policy_preprocessor.json",
            lambda c: c["steps"][3]["config"]["norm_map"].update(STATE="MIN_MAX"),
            f"{NORMALIZER} is malformed: it lacks 'observation.state.min'",
        ),
        (
            "lerobot",
            "policy_postprocessor.json",
            lambda c: c["steps"][0].update(state_file="gone"),
            "Cannot read .*gone",
        ),
        ("openpi", "config.json", lambda c: c.update(paligemma_variant="gemma_2b_lora"), "_lora"),
        ("openpi", NORM_STATS, lambda c: _actions(c).update(q01=None), "norm_stats.json is mal"),
        ("openpi", NORM_STATS, lambda c: _actions(c).update(q01=[2] * 7), "negative scale"),
        ("openpi", NORM_STATS, lambda c: _actions(c).update(q01=[-4] * 7), "relative to the state"),
        (
            "transformers",
            "processor_config.json",
            lambda c: c.update(state_q99=[1]),
            "processor_config.json is malformed: state_q01 and state_q99",
        ),
        (
            "transformers",
            "processor_config.json",
            lambda c: c.update(state_q01=[0], state_q99=[1]),
            "Set camera_keys",
        ),
    ],
)
def test_files_that_cannot_be_honoured_are_errors(copied, layout, name, change, message):
    edit((folder := copied(layout)) / name, change)
    assert files.matches(folder)
    with pytest.raises(UserError, match=message):
        files.published(folder, {})


def test_jax_and_pickles_are_errors(copied):
    ((folder := copied("openpi")) / "model.safetensors").rename(folder / "full_weights.pt")
    with pytest.raises(UserError, match=r"full_weights\.pt is a pickle"):
        files.published(folder, {})
    (folder / "params").mkdir()
    with pytest.raises(UserError, match="is a JAX checkpoint"):
        files.published(folder, {})


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"family_args": {"tokeniser": "x"}}, "family_args.tokeniser: .* mean tokenizer"),
        ({"family_args": {"max_token_len": 0}}, "family_args.max_token_len"),
        ({"family_args": {"statistics": "ur5"}}, "ur5 is not one of physical-intelligence/libero"),
        ({"family_args": {"delta_actions": True}}, "relative to the state"),
        ({"camera_keys": list("abcd")}, "1 to 3 cameras"),
        ({"raw_action_dim": 33, "action_offset": (), "action_scale": ()}, "32 at most"),
    ],
)
def test_wrong_conventions_are_errors(written, asked, message):
    with pytest.raises(UserError, match=message):
        empty_policy(written("openpi"), rules_of(written("openpi"), **asked))


def test_another_robot_of_openpi_must_be_described(copied):
    folder = copied("openpi")
    edit(folder / NORM_STATS, lambda c: _actions(c).update(q01=[0, 1, 0], q99=[2, 3, 0]))
    for robot in ("ur5e", "trossen"):
        shutil.copytree((folder / NORM_STATS).parent, folder / "assets" / robot)
    base = files.published(folder, {})
    assert "domain_name" not in base and base["family_args"]["discrete_state_input"]
    with pytest.raises(UserError, match="do not say how ur5e was trained"):
        files.published(folder, {"domain_name": "ur5e"})
    assert files.published(folder, {"domain_name": "ur5e", "family_args": {"statistics": "none"}})
    told = {"statistics": "ur5e", "discrete_state_input": True, "delta_actions": False}
    rules = rules_of(folder, camera_keys=["top"], family_args=told)
    assert rules.domain_name == "ur5e" and rules.action_offset == pytest.approx((1, 2), abs=1e-6)


def test_lerobots_cameras_are_those_of_its_data_by_their_own_names(copied):
    folder, own = copied("lerobot"), "observation.images.top"
    renamed = {"rename_map": {own: "observation.images.image2"}}
    edit(folder / "policy_preprocessor.json", lambda c: c["steps"][0].update(config=renamed))
    assert rules_of(folder).camera_keys == ("observation.images.image", own)
    tensors = {name: each.clone() for name, each in load_file(folder / NORMALIZER).items()}
    save_file(tensors | {f"{own}.mean": torch.ones(3, 1, 1)}, folder / NORMALIZER)
    rules = rules_of(folder)
    assert (rules.camera_keys, rules.state_keys) == ((own,), ("observation.state",))
    edit(folder / "policy_preprocessor.json", lambda c: c["steps"][3].pop("state_file"))
    assert "domain_name" not in files.published(folder, {})


@pytest.mark.runs
def test_a_tokenizer_from_elsewhere_goes_into_the_export(copied, policy, tmp_path):
    folder, seen = copied("openpi"), observations(policy("openpi"))[1]
    (tmp_path / "apart").mkdir()
    for file in folder.glob("tokenizer*"):
        file.rename(tmp_path / "apart" / file.name)
    proto = import_protobuf().ModelProto()
    for piece, index in sorted(pi05.tokenizer().get_vocab().items(), key=lambda each: each[1]):
        proto.pieces.add(piece=piece, score=-index, type=4 if piece == "\n" else 1)
    (tmp_path / "pieces.model").write_bytes(proto.SerializeToString())
    (tmp_path / "damaged.model").write_text("no pieces")

    def built(name):
        return empty_policy(
            folder, rules_of(folder, family_args={"tokenizer": str(tmp_path / name)})
        )

    expected = policy("openpi").read(seen)["tokens"]
    np.testing.assert_array_equal(built("apart").read(seen)["tokens"], expected)
    family = built("pieces.model")
    (tmp_path / "pieces.model").unlink()
    again = empty_policy(exported(family, tmp_path / "export"), family.rules)
    np.testing.assert_array_equal(again.read(seen)["tokens"], expected)
    for name, message in {"gone": "there is no tokenizer", "damaged.model": "Cannot load"}.items():
        with pytest.raises(UserError, match=message):
            built(name)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.runs
def test_an_export_has_the_statistics_in_use(written, policy, tmp_path, layout):
    same = exported(policy(layout), tmp_path / "same")
    assert rules_of(same) == policy(layout).rules
    if layout == "openpi":
        assert (same / NORM_STATS).read_bytes() == (written(layout) / NORM_STATS).read_bytes()

    told = {"discrete_state_input": True, "delta_actions": False}
    family = empty_policy(written(layout), rules_of(written(layout), **OTHER_ROBOT))
    other = exported(family, tmp_path / "other")
    native = files.published(other, {"camera_keys": ["top"], "family_args": told})
    for key in ("action_chunk_size", *files.STATISTICS, *files.STATE_STATISTICS):
        assert native[key] == pytest.approx(OTHER_ROBOT[key], abs=1e-6)
    seen = Observation((picture(0),), np.zeros((1, 3), np.float32), "go", 0)
    assert acted(load_policy(other, family.rules, CPU, torch.float32), [seen]).shape == (1, 4, 2)

    family.rules = family.rules.model_copy(update={"gripper": "signed"})  # which no library has
    assert "action_scale" not in files.published(exported(family, tmp_path / "signed"), {})


def test_other_checkpoints_do_not_match(tmp_path, copied):
    assert not files.matches(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "paligemma"}')
    assert not files.matches(tmp_path)
    ((folder := copied("openpi")) / "config.json").unlink()
    (folder / NORM_STATS).unlink()
    assert files.matches(folder)


@pytest.mark.runs
def test_files_need_no_torch(written):
    code = (
        "import sys, pathlib; from cosmos_ray.models.policies.pi05.files import published;"
        f"published(pathlib.Path({str(written('lerobot'))!r}), {{}});"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def lerobot(monkeypatch):
    """Its π0.5, made as small as ours."""
    module = pytest.importorskip("lerobot.policies.pi05.modeling_pi05")
    widths, pali = (
        {"gemma_2b": 32, "gemma_300m": 16},
        module.PaliGemmaForConditionalGenerationWithPiGemma,
    )
    expert = module.PiGemmaForCausalLM

    def small_pali(config):
        config.vision_config.update(pi05.SIGLIP | {"projection_dim": 32})
        config.text_config.vocab_size = pi05.VOCABULARY
        return pali(config)

    def small_expert(config):
        config.vocab_size = pi05.VOCABULARY
        return expert(config)

    monkeypatch.setattr(module, "PaliGemmaForConditionalGenerationWithPiGemma", small_pali)
    monkeypatch.setattr(module, "PiGemmaForCausalLM", small_expert)
    monkeypatch.setattr(
        module, "get_gemma_config", lambda name: module.GemmaConfig(widths[name], 2, 32, 8, 1, 8)
    )
    return module


def in_lerobot(module, folder):
    """The policy and its two pipelines. Its own loader would only print what fails to load."""
    from lerobot.policies.factory import make_pre_post_processors

    edit(folder / "config.json", lambda config: [config.pop(key) for key in pi05.SIZES])
    config = module.PreTrainedConfig.from_pretrained(folder)
    config.device = "cpu"
    model = module.PI05Policy(config)
    model.load_state_dict(load_file(folder / "model.safetensors"), strict=True)
    return model, *make_pre_post_processors(config, str(folder))


def commands_in_lerobot(model, before, after, family, row, cameras):
    batch = {
        f"observation.images.{name}": torch.from_numpy(row[key]).permute(2, 0, 1) / 255
        for name, key in zip(cameras, family.rules.camera_keys, strict=True)
    }
    batch["observation.state"] = torch.tensor(row[family.rules.state_keys[0]], dtype=torch.float32)
    batch = before(batch | {"task": row["prompt"]})
    return after(model.predict_action_chunk(batch, noise=family.noise(0)[None]))[0]


def commands_here(family, row):
    return commands_of(acted(family, [observation_of(row, family.rules, 0)])[0], row, family.rules)


@pytest.mark.runs
def test_commands_equal_lerobots_from_the_files_that_it_writes(lerobot, copied, tmp_path):
    from lerobot.policies.pi05.processor_pi05 import make_pi05_pre_post_processors

    model, before, _ = in_lerobot(lerobot, start := copied("lerobot"))
    model.config.text_tokenizer_name = str(start / "tokenizer")
    model.config.normalization_mapping["ACTION"] = type(
        model.config.normalization_mapping["STATE"]
    ).MEAN_STD
    pipelines = make_pi05_pre_post_processors(model.config, before.steps[3].stats)
    for each in (model, *pipelines):
        each.save_pretrained(tmp_path / "theirs")
    edit(tmp_path / "theirs/config.json", lambda config: config.update(pi05.SIZES))
    family = loaded(tmp_path / "theirs")
    assert (family.rules.action_normalization, family.rules.action_steps) == ("meanstd", 5)
    for row, error in ((sent(), 2e-4), (sent(shape=(45, 80)), 5e-3)):  # we round to bytes
        expected = commands_in_lerobot(model, *pipelines, family, row, ("image", "image2"))
        np.testing.assert_allclose(commands_here(family, row), expected, atol=error)
    image = picture(0, (45, 80))
    expected = lerobot.resize_with_pad_torch(torch.from_numpy(image) / 255, SIDE, SIDE)[0] * 255
    np.testing.assert_allclose(fitted(image, SIDE, files.layout_of(start)), expected, atol=0.501)


@pytest.mark.runs
def test_lerobot_runs_an_export_for_another_robot(lerobot, written, tmp_path):
    family = loaded(written("lerobot"), **OTHER_ROBOT)
    theirs = in_lerobot(lerobot, exported(family, tmp_path / "export"))
    row = {"observation.images.top": picture(0), "observation/state": [0.5, -1, 2], "prompt": "go"}
    expected = commands_in_lerobot(*theirs, family, row, ["top"])
    np.testing.assert_allclose(commands_here(family, row), expected, atol=1e-3)


@pytest.mark.slow
def test_the_published_shape_has_lerobots_tensors(copied):
    module = pytest.importorskip("lerobot.policies.pi05.modeling_pi05")
    stored = pi05.openpi_tensors(full=True, device="meta")
    ((folder := copied("openpi")) / "config.json").unlink()
    family = empty_policy(folder, rules_of(folder))
    keys = family.stored_keys(stored)
    for name, tensor in family.library.state_dict().items():
        assert stored[keys[name][0]].shape == tensor.shape
    with torch.device("meta"):
        theirs = module.PI05Pytorch(module.PI05Config(device="cpu")).state_dict()
    shapes = {key.replace("vision_model.", ""): each.shape for key, each in stored.items()}
    assert shapes == {key: each.shape for key, each in theirs.items() if "embed_tokens" not in key}
