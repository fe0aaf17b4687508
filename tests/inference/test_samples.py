"""Sample files and flags, as `--dry-run` resolves them. No model is opened."""

import codecs
import hashlib
import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cosmos_ray.cli.main import main
from cosmos_ray.config.sizes import whole_latents
from cosmos_ray.inference.samples.layers import merged
from tests.support import SHARED_DATA

URL = "https://example.org/media"
WAM = {"model_mode": "wam", "vision_path": f"{URL}.png", "domain_name": "av"}


@pytest.fixture
def dry(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, name="s.json", model="Cosmos3-Nano", code=0):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        (file := tmp_path / name).parent.mkdir(exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        words = ["generate", "-i", name, "-o", "out", "--checkpoint-path", model, "--dry-run"]
        found = main([*words, *flags])
        out, run.errors = capsys.readouterr()
        assert found == code, run.errors
        assert not (tmp_path / "out").exists()
        return [json.loads(line) for line in out.splitlines()]

    return run


def picked(sample, keys):
    return tuple(sample[key] for key in keys.split())


@pytest.mark.parametrize(
    ("fields", "model", "expected"),
    [
        ({}, "Cosmos3-Nano", ("text2video", 35, 6, 10, 1280, 720, 189, 24)),
        ({}, "nvidia/Cosmos3-Edge", ("text2video", 35, 6, 10, 832, 480, 121, 24)),
        ({"num_frames": 1}, "cosmos3-super", ("text2image", 50, 4, 3, 960, 960, 1, 24)),
        (
            {"num_frames": 1, "vision_path": f"{URL}.JPG?v=1"},
            "Cosmos3-Nano",
            ("image2image", 35, 6, 5, None, None, 1, 24),
        ),
        (
            {"vision_path": f"{URL}.mp4", "num_frames": 30, "aspect_ratio": "3:4"},
            "Cosmos3-Nano",
            ("video2video", 35, 6, 10, 832, 1104, 33, 24),
        ),
        (WAM | {"model_mode": "policy"}, "Cosmos3-Nano", ("wam", 30, 1, 10, None, None, 17, 24)),
        (
            {"vision_path": f"{URL}.png", "domain_name": "", "native_prompt_upsampling": False},
            "Cosmos3-Super-Image2Video-4Step",
            ("image2video", 4, 1, 10, 832, 480, 189, 24),
        ),
        (
            {"wsm": {"control_path": f"{URL}.mp4"}},
            "Cosmos3-Nano",
            ("text2video", 35, 1, 10, None, None, None, 10),
        ),
    ],
)
def test_defaults_follow_the_mode_and_the_model(dry, fields, model, expected):
    (sample,) = dry(fields | {"prompt": "A cart"}, model=model)
    keys = "model_mode num_steps guidance shift width height num_frames fps"
    assert picked(sample, keys) == expected


def test_flags_win_over_the_file_and_the_file_over_its_defaults(dry, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/base.yaml").write_text("{num_steps: 7, guidance: 2, fps: 12, extra: {a: 1}}")
    fields = {
        "defaults_file": "base.yaml",
        "guidance": 3,
        "fps": None,
        "seed": 1,
        "resolution": "480",
    }
    fields |= {"extra": {"b": 2}, "edge": {"control_path": f"{URL}.mp4"}}
    flags = (
        "--seed",
        "9",
        "--edge.preset_edge_threshold",
        "LOW",
        "--no-emphasize-control-in-prompt",
    )
    (sample,) = dry(fields, *flags, name="in/s.json")
    keys = "num_steps guidance fps seed shift emphasize_control_in_prompt extra"
    assert picked(sample, keys) == (7, 3, 12, 9, 5, False, {"a": 1, "b": 2})
    assert picked(sample["edge"], "control_path preset_edge_threshold") == (f"{URL}.mp4", "low")


def test_a_flag_for_the_shape_wins_over_a_size_in_the_file(dry):
    (sample,) = dry({"width": 64, "height": 48}, "--resolution", "256", "--aspect-ratio", "9,16")
    assert picked(sample, "width height") == (192, 320)


def test_the_checkpoint_gives_the_negative_prompt_unless_something_replaces_it(dry, tmp_path):
    for name, text in {
        "model/transformer/config.json": '{"hidden_size": 64}',
        "model/assets/negative_prompt.json": '{\n"look": "blurred"}',
        "own.txt": "\ufeffShaky\r\n",
        "none.json": "{}",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    rows = [
        {},
        {"num_frames": 1},
        {"negative_prompt_file": "own.txt"},
        {"defaults_file": "none.json"},
    ]
    negatives = [sample["negative_prompt"] for sample in dry(rows, model="model")]
    assert negatives == ['{"look": "blurred"}', None, "Shaky", None]


def test_paths_start_at_the_file_and_an_inline_prompt_wins(dry, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("in/prompt.txt", "in/a.png", "flag.txt"):
        (tmp_path / name).write_text(name)
    rows = [{"prompt_path": "prompt.txt", "vision_path": "a.png"}]
    rows.append({"prompt_path": "prompt.txt", "prompt": "Inline"})
    first, second = dry(rows, name="in/s.json")
    assert picked(first, "prompt vision_path") == ("in/prompt.txt", str(tmp_path / "in/a.png"))
    assert second["prompt"] == "Inline"
    flagged = dry(rows, "--prompt-path", "flag.txt", name="in/s.json")
    assert [sample["prompt"] for sample in flagged] == ["flag.txt"] * 2


def test_names_seeds_and_several_outputs(dry, tmp_path):
    samples = dry('{"seed": 4, "num_outputs": 2}\n\n{}\n', name="rows.jsonl")
    out = tmp_path / "out"
    digest = hashlib.sha256(f"rows_1|{out}/rows_1".encode()).hexdigest()
    assert [picked(sample, "name seed output_dir") for sample in samples] == [
        ("rows_0", 4, f"{out}/rows_0/0"),
        ("rows_0", 5, f"{out}/rows_0/1"),
        ("rows_1", int(digest[:8], 16) % 2**31, f"{out}/rows_1"),
    ]


CLEAN = {"name": "a", "prompt": "Café", "aspect_ratio": "16,9", "resolution": "480", "seed": 1}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.JSON", codecs.BOM_UTF8 + json.dumps(CLEAN, indent=1).replace("\n", "\r\n").encode()),
        ("s.jsonl", f"\r\n{json.dumps(CLEAN, ensure_ascii=False)}\r\n\r\n".encode("utf-16")),
        ("s.jsonl", json.dumps(CLEAN, indent=2)),
        ("s.json", json.dumps([CLEAN])),
        ("s.yml", yaml.safe_dump(CLEAN)),
        ("s.yaml", "---\nName: a\nPrompt: Café\naspect-ratio: 16:9\nresolution: 480p\nseed: '1'\n"),
    ],
)
def test_files_as_people_save_them_read_alike(dry, name, content):
    assert dry(content, name=name) == dry(CLEAN)


def test_yaml_keeps_the_spelling_of_names_and_reads_no_octal(dry):
    samples = dry("- {name: 0010, seed: 010}\n- {name: 1.10, seed: 1}", name="s.yaml")
    assert [picked(each, "name seed") for each in samples] == [("0010", 10), ("1.10", 1)]


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("s.yaml", "prompt: A cat.\nprompt: A dog.", "duplicate key prompt"),
        ("s.jsonl", '{}\n{"prompt": "a", "prompt": "b"}', "line 2: duplicate key prompt"),
        ("s.yaml", "prompt: Robot #2 waves.", "a # ends the prompt"),
        ("s.json", '{"prompt_path": "empty.txt"}', "empty.txt is empty"),
    ],
)
def test_a_prompt_is_never_lost_in_silence(dry, tmp_path, name, content, named):
    (tmp_path / "empty.txt").write_text("\n")
    dry(content, name=name, code=2)
    assert named in dry.errors


def test_a_resolved_sample_resolves_to_itself(dry):
    for fields in (CLEAN, WAM, {"edge": {}, "vision_path": f"{URL}.mp4"}):
        assert dry(*(resolved := dry(fields))) == resolved


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"pickle_file": "batch.pkl"}, "pickle_file is refused"),
        ({"tensors_file": "batch.pt"}, "tensors_file is refused"),
        ({"num_step": 3}, "num_step: no such field. Did you mean num_steps?"),
        ({"guidance": 8}, "guidance"),
        ({"resolution": "1080"}, "resolution: '1080' is not one of 256"),
        ({"name": "../up"}, "name:"),
        ({"duration_template": "{fps.__class__}"}, "duration_template"),
        ({"resolution_template": "{width:99999999}"}, "resolution_template"),
        ({"guidance_interval": [9, 1]}, "guidance_interval"),
        ({"autoregressive": True}, "autoregressive"),
        ({"width": 64}, "width, height"),
        ({"model_mode": "image2video"}, "vision_path: image2video needs it"),
        ({"model_mode": "text2image", "vision_path": f"{URL}.png"}, "text2image takes none"),
        ({"vision_path": "gone.png"}, "There is no file"),
        ({"vision_path": "ftp://host/a.png"}, "vision_path"),
        ({"vision_path": f"{URL}.mp4", "num_frames": 5}, "condition_frame_indexes_vision"),
        ({"model_mode": "audio_image2video", "vision_path": f"{URL}.png"}, "sound_path"),
        ({"enable_sound": True, "num_frames": 1}, "text2image has no sound"),
        ({"model_mode": "reasoner"}, "prompt: it is empty"),
        (WAM | {"domain_name": "pusth"}, "Did you mean pusht?"),
        (WAM | {"domain_name": "libero"}, "raw_action_dim"),
        (WAM | {"domain_id": 32}, "domain_id"),
        (WAM | {"model_mode": "forward_dynamics"}, "action_path"),
        (WAM | {"prompt_upsampling": True, "prompt": "Go"}, "prompt_upsampling"),
        ({"depth": {}, "vision_path": f"{URL}.mp4"}, "depth.control_path"),
        ({"edge": {}, "blur": {"weight": 2}, "vision_path": f"{URL}.mp4"}, "blur.weight"),
        ([{"name": "a"}, {"name": "A"}], "both named"),
        ([], "holds no sample"),
        ('{"prompt": "a",\n}', "line 2: not valid JSON"),
        ("[" * 10**5, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_mistakes_are_named(dry, fields, named):
    assert dry(fields, code=2) == []
    assert named in dry.errors and "s.json" in dry.errors


@pytest.mark.parametrize(
    ("fields", "flags", "model", "named"),
    [
        ({"enable_sound": True}, [], "Cosmos3-Edge", "makes no sound"),
        ({"num_steps": 8}, [], "Cosmos3-Super-Text2Image-4Step", "distilled to 4 steps"),
        ({}, [], "Cosmos3-Nanno", "Did you mean Cosmos3-Nano?"),
        ({}, ["--cp-size", "3"], "Cosmos3-Nano", "--cp-size 3 must divide the model's 32 heads"),
        ({}, ["--cfgp-size=2", "--backend=diffusers"], "Cosmos3-Nano", "2 needs --backend fast"),
        ({}, ["--dp-shard-size=2", "--enable-cpu-offload"], "Cosmos3-Nano", "cannot offload"),
        ({}, ["--tensor-parallel-size=2", "--device=cpu"], "Cosmos3-Nano", "only on GPUs"),
        ({}, ["--tensor-parallel-size=3"], "Cosmos3-Nano", "cannot be split 3 ways"),
        ({}, ["--gpu-memory-gib", "80"], "Cosmos3-Super", "--dp-shard-size 2 --cp-size 2"),
        ({}, ["--no-use-ema-weights"], "Cosmos3-Nano", "--no-use-ema-weights"),
        ({}, ["--pickle-file", "a"], "Cosmos3-Nano", "pickle_file is refused"),
        ({}, ["--max-num-seqs", "0"], "Cosmos3-Nano", "--max-num-seqs"),
        ({"normalize_cfg": True}, ["--backend", "diffusers"], "Cosmos3-Nano", "normalize_cfg"),
        ({}, ["--gpu-memory-gib", "48"], "Cosmos3-Super", "would fit, in GiB: --enable-layerwise"),
    ],
)
def test_what_a_model_or_a_flag_cannot_do_is_named(dry, fields, flags, model, named):
    dry(fields, *flags, model=model, code=2)
    assert named in dry.errors


def test_a_yaml_file_cannot_expand_without_end(dry):
    lines = [f"  k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else 'x'] * 9)}]" for n in range(9)]
    dry("extra:\n" + "\n".join(lines), name="s.yaml", code=2)
    assert "over 100000 values" in dry.errors


def test_fields_without_effect_and_unvalidated_mixes_warn(dry):
    control = {"control_path": f"{URL}.mp4"}
    rows = [
        {"temperature": 0.5, "sigma_max": 9, "num_frames": 9},
        {"seg": control, "depth": control},
        {"bad": 1},
    ]
    assert len(dry(rows, "--skip-invalid-samples", "--parallelism-preset", "latency")) == 2
    for words in (
        "temperature, sigma_max: no effect",
        "trained on 24 to",
        "single controls",
        "skipping",
    ):
        assert words in dry.errors


@given(st.integers(1, 10**5))
def test_frames_round_up_to_whole_latents(frames):
    assert whole_latents(frames) % 4 == 1 and 0 <= whole_latents(frames) - frames < 4


LAYERS = st.dictionaries(
    st.sampled_from("ab"), st.dictionaries(st.sampled_from("xyz"), st.integers())
)


@given(st.lists(LAYERS, max_size=4))
def test_each_value_comes_from_the_last_layer_that_has_it(layers):
    expected = {(k, key): v for layer in layers for k in layer for key, v in layer[k].items()}
    whole = merged(*layers)
    assert {(k, key): v for k in whole for key, v in whole[k].items()} == expected


def test_upstreams_examples_pass_a_dry_run_without_torch_or_ray(tmp_path):
    if not (folder := SHARED_DATA / "cosmos-samples").is_dir():
        pytest.skip("needs Cosmos-Framework's sample files")
    words = ["generate", "-i", f"{folder}/*.json*", "-o", str(tmp_path), "--dry-run"]
    words += ["--checkpoint-path", "Cosmos3-Nano"]
    script = f"import sys; from cosmos_ray.cli.main import main; assert main({words}) == 0; "
    script += "assert not {'torch', 'ray'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len([json.loads(line) for line in done.stdout.splitlines()]) == 27
