import json
import math
import random
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cosmos_ray.cli.main import main
from cosmos_ray.config.upstream_experiments import EXPERIMENTS
from cosmos_ray.config.upstream_file import KINDS, Values
from cosmos_ray.config.upstream_names import GENERATOR, containing, patterns_for
from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.errors import UserError
from cosmos_ray.models.patterns import matching
from cosmos_ray.video import write_video
from cosmos_ray.workers.optimizer import learning_rate
from tests.cosmos3 import footage
from tests.support import SHARED_DATA, Transcriber, history, train, write_rows
from tests.upstream import LAYER, network, save_dcp, their_name, weights_of, write_run

VARIABLES = ("DATASET_PATH", "LIBERO_ROOT", "DROID_ROOT")
INNER = [name for name, theirs in LAYER.items() if "moe_gen" in theirs]
INNER += [f"mlp_moe_gen.{x}_proj" for x in ("gate", "up", "down")]
INNER += ["input_layernorm_moe_gen", "post_attention_layernorm_moe_gen"]
# The generator of a model with 64 layers, in Diffusers' names.
NAMES = [f"layers.{depth}.{name}.weight" for depth in range(64) for name in INNER]
NAMES += ["norm_moe_gen.weight", "action_modality_embed", "audio_modality_embed"]
for end in ("weight", "bias"):
    NAMES += [f"{x}proj_{way}.{end}" for x in ("", "audio_") for way in ("in", "out")]
    NAMES += [f"time_embedder.linear_{n}.{end}" for n in (1, 2)]
NAMES += [f"action_proj_{way}.{x}.weight" for way in ("in", "out") for x in ("fc", "bias")]
THEIRS = {name: their_name(name) for name in NAMES}


@pytest.fixture(autouse=True)
def variables(monkeypatch, tmp_path):
    for name in ("WAN_VAE_PATH", "BASE_CHECKPOINT_PATH", "VLM_SAFETENSORS_PATH"):
        monkeypatch.delenv(name, raising=False)
    for name in (*VARIABLES, "VIDEOPHYSICS_ROOT", "IMAGINAIRE_OUTPUT_ROOT"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture
def toml(tmp_path):
    def write(text="", experiment="vision_sft_nano"):
        (tmp_path / "job.toml").write_text(f'job.experiment = "{experiment}"\n{text}\n')
        return str(tmp_path / "job.toml")

    return write


def selected(patterns):
    return set(matching(patterns, NAMES, "key", "parameter"))


def selected_there(*patterns):
    return {name for name, theirs in THEIRS.items() if any(p in theirs for p in patterns)}


@pytest.mark.runs
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_is_a_recipe(toml, tmp_path, name):
    recipe = load_recipe(toml(experiment=name))
    assert recipe.job.name == name and recipe.data.path.startswith(str(tmp_path))
    assert recipe.algorithm == ("sft" if name.startswith("videophy2") else "flow_sft")


def test_keys_variables_and_overrides(toml, tmp_path, monkeypatch):
    file = toml("""
        job.name = "run_${custom.tag}"
        job.group = "g"
        custom = {tag = 7, anything = [1, 2026-01-02]}
        model.tokenizer.vae_path = "${oc.env:WAN_VAE_PATH}"
        model.ema = {enabled = true, rate = 0.05}
        model.parallelism = {data_parallel_shard_degree = -1, context_parallel_shard_degree = 2}
        optimizer = {betas = [0.8, 0.9], fused = true, weight_decay = "${oc.env:DECAY,0.25}"}
        trainer = {max_iter = 7, grad_accum_iter = 3, logging_iter = 1}
        checkpoint.load_path = "${oc.env:BASE_CHECKPOINT_PATH}"
        dataloader_train.max_sequence_length = 10000
    """)
    with pytest.raises(UserError, match="set the variable BASE_CHECKPOINT_PATH"):
        load_recipe(file)
    assert load_recipe(file, ["model.path=mine"]).model.path == "mine"
    assert load_recipe(file, ["checkpoint.load_path=???"]).model.path == "nvidia/Cosmos3-Nano"
    monkeypatch.setenv("BASE_CHECKPOINT_PATH", "a ${b}")
    recipe = load_recipe(file, ["model.config.ema.iteration_shift=4", "rl.seed=5"])
    rl, notes = recipe.rl, "\n".join(recipe.about.notes)
    assert recipe.model.path == "a ${b}"
    assert recipe.job.output_dir == f"{tmp_path}/IMAGINAIRE_OUTPUT_ROOT/cosmos3/g/run_7"
    assert recipe.data.path == f"{tmp_path}/DATASET_PATH/train/video_dataset_file.jsonl"
    assert (rl.max_steps, rl.seed, rl.ema.rate, rl.ema.iteration_shift) == (7, 5, 0.05, 4)
    assert (rl.optimizer.betas, rl.optimizer.weight_decay) == ((0.8, 0.9), 0.25)
    # Four pairs of ranks, three passes each, of four clips.
    assert (recipe.trainer.workers, rl.batch_per_replica) == (8, 48)
    assert recipe.data.system_prompt == "" and "there no text is left" in notes
    assert recipe.trainer.parallel.cp == 2 and "48 clips" in notes
    idle = "custom, model.tokenizer.vae_path, optimizer.fused, trainer.logging_iter"
    assert notes.endswith(f"no effect here: {idle}")


@pytest.mark.parametrize(
    ("experiment", "decay"),
    [
        ("vision_sft_nano", lambda t: (1 + math.cos(math.pi * t)) / 2),
        ("action_policy_libero_nano", lambda t: 1 - t),
    ],
)
def test_each_step_has_the_rate_that_it_has_there(toml, experiment, decay):
    text = (
        "cycle_lengths = [14], warm_up_steps = [4], f_start = [0.1], f_max = [0.5], f_min = [0.2]"
    )
    file = toml(f"scheduler = {{{text}}}\noptimizer.lr = 2\ntrainer.max_iter = 9", experiment)
    settings = load_recipe(file).rl.optimizer
    factors = [0.1, 0.2, 0.3, 0.4, *(0.2 + 0.3 * decay(n / 10) for n in range(11)), 0.2]
    rates = [learning_rate(settings, step, 9) for step in range(1, 17)]
    assert rates == pytest.approx([2 * factor for factor in factors])


@pytest.mark.runs
def test_policies_have_its_prompts_and_droid_its_long_cycle(toml):
    libero, droid = (load_recipe(toml("", f"action_policy_{x}_nano")) for x in ("libero", "droid"))
    assert libero.data.robot.view_description.startswith("The left half shows the third-person")
    assert droid.data.robot.format_prompt_as_json
    rl = load_recipe("sft/policy_droid").rl
    assert learning_rate(rl.optimizer, 10_001, rl.max_steps) == pytest.approx(2e-4 * 0.4 * 0.9)


def test_the_same_parameters_train_as_fast_and_start_afresh(toml):
    text = """
        optimizer.keys_to_select = ["moe_gen", "vae2llm", "llm2action", "q_proj", "nothing"]
        optimizer.lr_multipliers = {"layers.1" = 2, q_proj_moe_gen = 3, 2llm = 4}
        checkpoint.keys_to_skip_loading = ["net_ema.", "net.vae2llm", "llm2action", "llm2vae"]
    """
    recipe = load_recipe(toml(text))
    optimizer, notes = recipe.rl.optimizer, "\n".join(recipe.about.notes)
    trained = selected(optimizer.train_keys)
    assert trained == selected_there("moe_gen", "vae2llm", "llm2action")
    assert "layers.0.self_attn.norm_added_q.weight" in trained
    assert selected(recipe.model.reinit) == selected_there("vae2llm", "llm2action")
    ours, theirs = {}, {}
    for pattern in sorted(optimizer.lr_multipliers, key=len):
        ours |= dict.fromkeys(selected([pattern]) & trained, optimizer.lr_multipliers[pattern])
    for pattern, rate in (("2llm", 4), ("q_proj_moe_gen", 3), ("layers.1", 2)):  # the first wins
        theirs |= dict.fromkeys(selected_there(pattern) & trained, rate)
    assert ours == theirs
    assert all(s in notes for s in ("text tower", "matches nothing", "is loaded, such as llm2vae"))


def test_any_part_of_a_name_selects_the_same_parameters():
    assert sorted(THEIRS.values()) == sorted(GENERATOR)
    chance = random.Random(0)
    for name in chance.sample(GENERATOR, 15) + GENERATOR[-18:]:
        start = chance.randrange(len(name))
        pattern = name[start : start + chance.randint(2, 30)]
        patterns = patterns_for(containing([pattern], GENERATOR), GENERATOR, [pattern])
        assert selected(patterns) == selected_there(pattern), pattern


def test_an_adapters_targets_are_whole_names(toml):
    text = 'model.lora_target_modules = "o_proj_moe_gen, up_proj,vae2llm,moe_gen"'
    recipe = load_recipe(toml(text, "vision_sft_super"))
    adapters = recipe.rl.adapters
    assert selected(adapters.targets) == selected_there("o_proj_moe_gen", "up_proj", "vae2llm")
    assert (adapters.rank, adapters.alpha, recipe.rl.optimizer.train_keys) == (16, 32, ())
    assert "no layer of the generator is moe_gen" in "".join(recipe.about.notes)


def test_a_reasoners_weights(toml, monkeypatch):
    text = 'model.backbone.model_name = "a/b"\ncheckpoint.load_path = "???"'
    file = toml(text, "videophy2_sft_nano")
    assert load_recipe(file).model.path == "a/b"
    monkeypatch.setenv("VLM_SAFETENSORS_PATH", "/merged")
    assert load_recipe(file).model.path == "/merged"
    override = "model.config.policy.backbone.safetensors_path=/other"
    assert load_recipe(file, [override]).model.path == "/other"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer.lrr = 1", "optimizer.lrr: no such key. Did you mean optimizer.lr?"),
        ("rl.max_steps = 1", "rl.max_steps: no such key"),
        ("trainer.max_iter = 'many'", "trainer.max_iter: Input should be a valid integer"),
        ("scheduler.f_max = [1, 1]", "one cycle, not 2"),
        ("trainer.max_iter = 1001", "rate of 0 for the last 1 of"),
        ("job.task = 'vlm'", 'has the task "vfm"'),
        ("optimizer.keys_to_select = ['lora_']", "selects nothing"),
        ("job.name = '${oc.env:HF_TOKEN}'", "would be saved with the run"),
        ("[job", "line 2"),
        ("custom.a = " + "[" * 5000, "deeper than 16"),
        ("#" * 2**20, "over 1048576 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(toml, text, message):
    with pytest.raises(UserError, match=rf"job\.toml: .*{message}"):
        load_recipe(toml(text))


def test_an_unknown_experiment_lists_the_known(toml):
    with pytest.raises(UserError, match=r"vision_nano is unknown.*vision_sft_edge.*videophy2"):
        load_recipe(toml(experiment="vision_nano"))


ATOMS = st.one_of(st.integers(), st.floats(), st.booleans(), st.text("${}a.:1", max_size=6))


@given(st.sampled_from(sorted(KINDS)), ATOMS | st.lists(ATOMS, max_size=2) | st.dates())
def test_any_value_is_taken_or_refused_by_its_key(key, value):
    try:
        Values({"job.experiment": "vision_sft_nano", key: value}, {})[key]
    except ValueError as error:
        assert key in str(error)


def test_a_file_from_windows_and_a_dry_run(toml, tmp_path, capsys):
    file = toml("trainer.max_iter = 3\ntrainer.logging_iter = 1")
    windows = tmp_path / "JOB2.TOML"
    text = (tmp_path / "job.toml").read_text()
    windows.write_text(text, "utf-8-sig", newline="\r\n")
    assert load_recipe(str(windows)) == load_recipe(file)
    assert main(["train", file, "--dry-run", "--config-only", "--", "trainer.max_iter=4"]) == 0
    assert capsys.readouterr().out.count("trainer.logging_iter") == 1


def test_its_own_run_is_not_written_over_but_can_be_started_from(toml, tmp_path):
    run = tmp_path / "IMAGINAIRE_OUTPUT_ROOT/cosmos3/sft/vision_sft_nano"
    write_run(run, {"net.a": torch.ones(1)})
    with pytest.raises(UserError, match="holds a run of Cosmos-Framework"):
        load_recipe(toml())
    model = load_recipe(toml(), ["job.name=next", f"checkpoint.load_path={run}"]).model
    assert (model.path, model.use_ema_weights) == (str(run), False)


def write_clips(root):
    (root / "train").mkdir(parents=True)
    write_video(root / "train/a.mp4", footage(61, 64, 32), 24, 10)
    window = {"start_frame": 0, "end_frame": 60, "temporal_interval": 1, "caption": "blocks"}
    row = {"uuid": "a", "duration": 2.5, "width": 64, "height": 32, "vision_path": "a.mp4"}
    write_rows(root / "train/video_dataset_file.jsonl", [row | {"t2w_windows": [window]}])


def write_physics(root):
    for split in ("train", "val"):
        (folder := root / f"videophy2_{split}").mkdir(parents=True)
        write_video(folder / "a.mp4", footage(8, 32, 32), 4, 10)
        question = [{"type": "video", "video": "video_0"}, {"type": "text", "text": split}]
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "3"}]
        (folder / "a.json").write_text(json.dumps({"conversations": turns}))
        write_rows(folder / "meta.json", [[{"media": "a.mp4", "conversation": "a.json"}]])


SMALL = ("cluster.device=cpu", "trainer.workers=1", "rl.batch_per_replica=1", "trainer.max_iter=2")
TINY_CLIPS = ("data.width=64", "data.height=32", "data.num_frames=5")


@pytest.mark.runs
def test_a_file_trains_from_a_run_of_theirs_and_resumes(toml, cosmos3, tmp_path):
    base, progress = cosmos3("edge"), Transcriber()
    write_clips(tmp_path / "DATASET_PATH")
    state = network(base) | network(base, "net_ema.", plus=1)
    text = f"""
        checkpoint.load_path = "{write_run(tmp_path / "theirs", state)}"
        model.precision = "float32"
        scheduler.warm_up_steps = [0]
    """
    file, overrides = toml(text, "vision_sft_edge"), (*SMALL, *TINY_CLIPS, f"model.base={base}")
    run = train(file, *overrides, progress=progress).output_dir
    before, after = weights_of(base), weights_of(run / "export")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == selected_there("moe_gen", "time_embedder", "vae2llm", "llm2vae") & {*before}
    assert progress.text.count("left behind: optimizer") == 1
    train(file, *overrides, "trainer.max_iter=3")
    assert len(history(run, "train/grad_norm")) == 3
    further = load_recipe(file, ["job.name=next", f"checkpoint.load_path={run}"]).model
    assert further.path == str(run) and further.is_default("use_ema_weights")


@pytest.mark.runs
@pytest.mark.parametrize(
    "name",
    ["vision_sft_nano", "vision_sft_super", "videophy2_sft_nano", "action_policy_libero_10_nano"],
)
def test_its_published_files_train(name, cosmos3, tmp_path, monkeypatch):
    if not (file := SHARED_DATA / f"cosmos-toml/{name}.toml").is_file():
        pytest.skip("needs Cosmos-Framework's example files")
    nano, overrides = cosmos3("nano"), list(SMALL)
    if name.startswith("videophy2"):
        write_physics(tmp_path / "VIDEOPHYSICS_ROOT")
        monkeypatch.setenv("VLM_SAFETENSORS_PATH", str(nano))
    else:
        save_dcp(network(nano), tmp_path / "converted/model")
        monkeypatch.setenv("BASE_CHECKPOINT_PATH", str(tmp_path / "converted"))
        overrides.append(f"model.base={nano}")
    if name.startswith("vision"):
        write_clips(tmp_path / "DATASET_PATH")
        overrides += TINY_CLIPS
    if "libero" in name:
        shutil.copytree(SHARED_DATA / "lerobot-v3/video", tmp_path / "LIBERO_ROOT")
        overrides += ["job.wandb_mode=disabled"]
    result = train(str(file), *overrides)
    assert result.finished and result.output_dir.name == name
    assert [0 < n < math.inf for n in history(result.output_dir, "train/grad_norm")] == [True] * 2
