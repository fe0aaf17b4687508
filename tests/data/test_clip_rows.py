import gzip
import io
import json
import shutil
import tarfile
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosmos_ray import media
from cosmos_ray.config.clips import ClipData, ClipPairData, SceneData
from cosmos_ray.config.sections import ValidationSettings
from cosmos_ray.data import files as finding
from cosmos_ray.data.columns import BadRow
from cosmos_ray.data.dataset import load_dataset
from cosmos_ray.data.examples import _ClipChecker
from cosmos_ray.errors import UserError
from cosmos_ray.storage import locate
from tests.s3_server import BUCKET
from tests.support import Transcriber


@pytest.fixture
def load(tmp_path):
    def loaded(path, kind=ClipData, validation=None, progress=None, **settings):
        checks = ValidationSettings(enabled=validation is not None, **validation or {})
        shutil.rmtree(spool := tmp_path / "spool", ignore_errors=True)
        data = kind(path=path and str(path), **settings)
        return load_dataset(data, checks, lambda _: True, spool, progress or Transcriber())

    return loaded


@pytest.fixture
def top(tmp_path):
    return tmp_path / "set"


def content(value):
    if isinstance(value, dict):
        return json.dumps(value).encode()
    if isinstance(value, list):
        return b"".join(content(row) + b"\n" for row in value)
    return value.encode() if isinstance(value, str) else value


def write(top, files):
    """Nothing is decoded here, so a clip may hold any word."""
    for name, value in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content(value))
    return top


def packed(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, value in members.items():
            (info := tarfile.TarInfo(name)).size = len(content(value))
            tar.addfile(info, io.BytesIO(content(value)))
    return file.getvalue()


def examples(rows):
    return rows.examples(range(len(rows)))


def seen(rows):
    """Each caption with what its clips hold."""

    def held(part):
        with media.opened(part, "here") as file:
            return file.read().decode()

    return [(example.prompt, *map(held, example.clips)) for example in examples(rows)]


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def window(start, end, **more):
    return {"start_frame": start, "end_frame": end, "temporal_interval": 1, "caption": "c"} | more


def upstream(name, *windows, duration=5.0):
    row = {"uuid": name, "duration": duration, "width": 640, "height": 480}
    return row | {"vision_path": f"videos/{name}.mp4", "t2w_windows": list(windows)}


MEDIA = {"a.mp4": "A", "b.png": "B"}
ROWS = [{"caption": "one", "video": "a.mp4"}, {"Prompt": "twö", "image": "b.png"}]
BESIDE = MEDIA | {"a.txt": "one\n", "b.json": {"caption": "twö"}}
EMBEDDED = [{"text": "one", "image": {"bytes": b"A"}}, {"text": "twö", "image": {"bytes": b"B"}}]
NAMED = [{"file_name": "a.mp4", "text": "one"}, {"file_name": "b.png", "text": "twö"}]
IN_ORDER = dict(sorted(BESIDE.items()))
LAYOUTS = {
    "jsonl": MEDIA | {"rows.jsonl": ROWS},
    "json beside captions": BESIDE | {"a.txt": "no", "rows.json": json.dumps(ROWS)},
    "csv": MEDIA | {"rows.csv": "\ufeffClips\r\nCaption;Video\r\none;a.mp4\r\ntwö;b.png\r\n"},
    "parquet": {"rows.parquet": parquet(EMBEDDED)},
    "metadata": BESIDE | {"a.txt": "no", "other.csv": "x", "metadata.jsonl": NAMED},
    "metadata.csv": MEDIA | {"metadata.csv": "file_name,text\na.mp4,one\nb.png,twö\n"},
    "captions": BESIDE | {"gone.json": {"caption": "no"}, "notes.txt": "no", "a.jpg": "thumbnail"},
    "as on Windows": {"a.MP4": "A", "a.TXT": "one\r\n".encode("utf-16"), "._a.MP4": "junk"}
    | {"in/b.png": "B", "in/b.png.txt": "\ufefftwö"},
    "classes": {"car/a.mp4": "A", "car/a.txt": "one", "train/b.png": "B", "train/b.json": '"twö"'},
    "shard": {"0.tar": packed(IN_ORDER)},
    "gzipped shard": {"0.tar.gz": gzip.compress(packed(IN_ORDER))},
    "img2dataset": {"00.tar": packed(IN_ORDER), "00.parquet": "log", "00_stats.json": "{}"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_clips(load, top, layout):
    data = load(write(top, LAYOUTS[layout]))
    assert seen(data.training) == [("one", "A"), ("twö", "B")]
    moved = load(top.rename(top.with_name("moved")), SceneData)
    assert seen(moved.training) == [("one",), ("twö",)]
    assert load(top.with_name("moved")).identity == data.identity


def test_a_pattern_may_name_the_media(load, top):
    write(top, BESIDE | {"c.png": "C", "c.TXT": "three"})
    assert seen(load(top / "*.png").training) == [("twö", "B"), ("three", "C")]


def test_a_caption_reads_in_a_shard_as_it_does_in_a_folder(load, top):
    def both(caption):
        files = {"a.mp4": "A", "a.txt": caption}
        return write(top / "loose", files), write(top / "packed", {"0.tar": packed(files)})

    for folder in both("\ufeffone\r\ntwö\r\n\x1a"):
        assert seen(load(folder).training) == [("one\ntwö", "A")]
    for folder in both("one".encode("utf-16-le")):
        with pytest.raises(UserError, match=r"a\.txt: not plain text"):
            load(folder)


def test_a_clip_without_a_caption_is_named(load, top):
    with pytest.raises(UserError, match=r"set/c\.mov: it has no caption\. Write one in c\.txt"):
        load(write(top, BESIDE | {"c.mov": "C"}))
    assert seen(load(top, video_column=None).training) == [("twö", "B")]


def test_folders_of_captioned_media_may_be_splits(load, top):
    files = {"train/x/a_test.mp4": "A", "train/x/a_test.txt": "1", "Val/b.png": "B"}
    data = load(write(top, files | {"Val/b.txt": "2"}), validation={})
    assert (seen(data.training), seen(data.validation)) == ([("1", "A")], [("2", "B")])
    with pytest.raises(UserError, match="train/x is training data"):
        load(top, validation={"data": {"path": str(top / "train/x")}})


def with_captions(*names):
    return {each: "x" for name in names for each in (name, name.rpartition(".")[0] + ".txt")}


@pytest.mark.parametrize(
    ("files", "lost"),
    [
        (with_captions("x.png", "old/b.png") | {"old/metadata.jsonl": NAMED[1:]}, "x.png"),
        (with_captions("x.png", "train/a.png", "val/b.png"), "x.png"),
        (with_captions("more/x.png", "train/a.png", "val/b.png"), "more/x.png"),
        (with_captions("x.heic", "a.png", "a.xmp"), "x.heic"),
    ],
)
def test_captioned_clips_that_are_left_out_are_named(load, top, files, lost):
    assert len(load(write(top, files), progress=(said := Transcriber())).training) == 1
    assert f"1 captioned files are left out, such as {top / lost}." in said.text


def test_rarer_kinds_are_read_and_clips_beside_a_lone_split_are_named(load, top):
    write(top, with_captions("a.jfif", "b.wmv", "c.MTS", "d.flv"))
    assert len(load(top, progress=(said := Transcriber())).training) == 4 and not said.lines
    with pytest.raises(UserError, match=r"split train.* 4 captioned files .* outside val"):
        load(write(top, with_captions("val/e.png")))


def test_a_json_replaces_neither_its_clip_nor_the_words_beside_it(load, top):
    sidecar = {"caption_json": {"subjects": "old"}, "video": "../source.mp4"}
    write(top, {"a.png": "A", "a.txt": "new", "a.json": sidecar, "../source.mp4": "B"})
    assert seen(load(top).training) == [("new", "A")]


def test_structured_captions_become_json_and_columns_stay(load, top):
    caption = {"subjects": ["a café"], "fps": 3}
    rows = [{"caption": "no", "caption_json": caption, "video": "a.mp4", "score": 2}]
    (example,) = examples(load(write(top, MEDIA | {"r.jsonl": rows}) / "r.jsonl").training)
    assert json.loads(example.prompt) == caption and example.columns == rows[0]
    alone = load(write(top, {"a.json": caption}) / "a.mp4").training
    assert seen(alone) == [(example.prompt, "A")]


@pytest.mark.parametrize("name", ["video_dataset_file.jsonl", "video_dataset_file.jsonl.gz"])
def test_upstreams_folder(load, top, name):
    pack = gzip.compress if name.endswith("gz") else bytes
    first = window(3, 63, temporal_interval=2, caption_json={"actions": "x"})
    train = [
        upstream("a", first, window(0, 59), duration=61),
        upstream("b", window(0, 99), duration=61.5),
        upstream("c", window(10, 20)),
        upstream("d"),
    ]
    files = {f"train/{name}": train, f"val/{name}": [upstream("v", window(0, 99))]}
    write(top, {name: pack(content(rows)) for name, rows in files.items()})
    write(top, {f"train/videos/{n}.mp4": n for n in "abc"} | {"val/videos/v.mp4": "v"})
    write(top, {"train/captions/a/caption.json": {"x": 1}, "val/inference_prompt/v.json": ROWS[0]})
    data = load(top, validation={})
    assert [clip for _, clip in seen(data.training)] == ["a", "b", "c"]
    assert seen(data.validation) == [("c", "v")]
    strict = load(top, progress=(said := Transcriber()), max_duration_s=61, min_window_frames=61)
    (kept,) = examples(strict.training)
    only = {"start": 3, "end": 63, "step": 2, "caption": '{"actions": "x"}'}
    assert kept.clips[0]["windows"] == [only]
    assert sorted(line.removeprefix("data.path: left out ") for line in said.lines) == [
        "1 clips over data.max_duration_s=61",
        "1 clips with only such windows",
        "1 clips without windows",
        "2 windows under data.min_window_frames=61",
    ]


def test_pairs_in_every_form(load, top):
    shard = packed({"0.loser.mp4": "B", "0.txt": "p", "0.winner.mp4": "A"})
    places = {"win_offset": shard.index(b"A\0"), "lose_offset": shard.index(b"B\0")}
    offsets = {"prompt": "p", "win_length": 1, "lose_length": 1} | places
    files = {
        "named.jsonl": [{"prompt": "p", "winner_video": "a.mp4", "loser_video": "b.png"}],
        "pairs.tar": shard,
        "pairs.jsonl": [offsets],
        "other.csv": f"{','.join(offsets)}\n{','.join(map(str, offsets.values()))}",
        "own.jsonl": [offsets | {"tar_path": "pairs.tar"}],
        "1.tar": packed(
            {"0.json": {"prompt": "p", "winner": "0.x.png", "loser": "y.png"}}
            | {"0.x.png": "A", "0.y.png": "B"}
        ),
    }
    write(top, MEDIA | files)
    for name in files:
        settings = {"tar_path": str(top / "pairs.tar")} if name == "other.csv" else {}
        assert seen(load(top / name, ClipPairData, **settings).training) == [("p", "A", "B")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_may_be_lines(load, top, encoding):
    lines = " a cat, «asleep» \r\n\r\n{not json\r\n\x1a".encode(encoding)
    write(top, {"train.txt": lines, "test.txt": "a dog", "README.txt": "no"})
    data = load(top, SceneData, validation={})
    assert seen(data.training) == [("a cat, «asleep»",), ("{not json",)]
    assert examples(data.training)[1].origin.endswith("train.txt, line 3")
    assert seen(data.validation) == [("a dog",)]


def test_no_clip_is_on_both_sides(load, top):
    write(top, {f"{n}.png": str(n) for n in range(40)})
    twice = [{"caption": f"{n} {m}", "image": f"{n}.png"} for n in range(40) for m in "ab"]
    chain = [{"prompt": "p", "winner": f"{n}.png", "loser": f"{n + 1}.png"} for n in range(39)]
    write(top, {"a.jsonl": twice[::2], "b.jsonl": twice[1::2], "pairs.jsonl": chain})
    mixture = [{"path": str(top / name)} for name in ("a.jsonl", "b.jsonl")]
    for path, kind, more in (None, ClipData, mixture), (top / "pairs.jsonl", ClipPairData, []):
        data = load(path, kind, {}, mixture=more)
        trained, held = (
            {clip for _, *clips in seen(rows) for clip in clips}
            for rows in (data.training, data.validation)
        )
        assert len(held) >= 4 and len(trained) >= 30 and not trained & held


def test_a_run_is_known_by_what_it_trains_on(load, top):
    first = load(write(top, BESIDE)).identity
    assert json.loads(json.dumps(first)) == first
    assert load(top, latent_cache="cache", max_undecodable=1).identity == first
    for key, value in {"resolution": "480", "num_frames": 5, "fps": 3, "sound": True}.items():
        changed = load(top, **{key: value}).identity
        assert [name for name in first if first[name] != changed[name]] == [f"data.{key}"]
    for change in ({"a.txt": "other"}, {"a.txt": "one", "a.mp4": "longer"}):
        assert load(write(top, change)).identity["data.path"] != first["data.path"]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"video": "a.mp4"}, {}, "line 1: nothing in the column 'prompt'; the row has video"),
        ({"caption": " ", "video": "a.mp4"}, {}, "nothing in the column 'caption'"),
        ({"caption": "x"}, {}, "set data.video_column or data.image_column"),
        (ROWS[0], {"video_column": "clip"}, "nothing in the column 'clip'"),
        ({"caption": "x", "video": ["a.mp4", "a.mp4"]}, {}, "one picture or video, not 2"),
        ({"caption": "x", "video": "c.mp4"}, {}, "there is no video file"),
        ({"caption": "\ud83d", "video": "a.mp4"}, {}, "half of a character"),
        ({"prompt": [{"role": "user", "content": "x"}]}, {}, "a caption must be text"),
        (upstream("a", window(5, 4)), {}, "`end_frame` must be a number of at least 5, not 4"),
        (upstream("a", window(0.5, 4)), {}, "`start_frame` must be a whole number"),
        (upstream("a", window(0, 4, temporal_interval=0)), {}, "`temporal_interval` must"),
        (upstream("a", "all"), {}, "a list of objects"),
        (ROWS[0], {"min_window_frames": 5}, "data.min_window_frames has no effect"),
        ({"prompt": "x", "winner": "a.mp4", "loser": "./a.mp4"}, {}, "are the same"),
        ({"prompt": "x", "winner": "a.mp4"}, {}, "'loser_video'.*set data.rejected_column"),
    ],
)
def test_a_bad_row_is_explained(load, top, row, settings, message):
    write(top, MEDIA | {"rows.jsonl": [row]})
    with pytest.raises(UserError, match=message):
        load(top, ClipPairData if "winner" in row else ClipData, **settings)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (SceneData, {"resolution": ["256", "480"]}, "several resolutions"),
        (ClipData, {"resolution": ["256", "480"], "width": 32, "height": 32}, "several"),
        (SceneData, {"media_root": "x"}, "media_root has no effect"),
        (ClipData, {"sound": True, "num_frames": 1}, "sound has no effect"),
    ],
)
def test_a_setting_without_effect_is_refused(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        kind(path="rows", **settings)


KEYS = ["caption", "caption_json", "video", "winner", "loser", "t2w_windows", "start_frame"]
KEYS += ["end_frame", "duration", "win_offset", "win_length", "path", "bytes", "offset"]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 3, -1, 10**400, float("inf"), "", "x", "[{", "\0", b"x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3), st.booleans())
def test_any_row_is_read_or_refused(changes, pair):
    data = ClipPairData(path="x") if pair else ClipData(path="x", max_duration_s=9)
    row = {"caption": "c", "video": b"A", "winner": b"A", "loser": b"B"} | changes
    try:
        checked = _ClipChecker(locate("/nowhere/x"), data, Counter()).check(row, "here")
    except BadRow:
        return
    assert not checked or (checked.example.prompt and len(checked.example.clips) == data.clips)


def test_a_hub_data_set_comes_with_its_media(load, top, monkeypatch):
    asked = []

    def download(name, key, repo_type, allow_patterns):
        asked.extend(allow_patterns)
        return write(top, BESIDE)

    monkeypatch.setattr(finding, "download", download)
    assert len(load("someone/clips").training) == 2 and "*" in asked


@pytest.mark.runs
def test_captioned_media_on_s3(load, s3):
    write(top := locate(BUCKET) / "captioned", {f"train/{k}": v for k, v in BESIDE.items()})
    data = load(write(top, {"test/c.png": "C", "test/c.txt": "three"}), validation={})
    assert seen(data.training) == [("one", "A"), ("twö", "B")]
    assert seen(data.validation) == [("three", "C")]
