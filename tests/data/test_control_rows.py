import pytest

from cosmos_ray.config.clips import ClipData, ClipPairData, SceneData
from cosmos_ray.config.validate import validate
from cosmos_ray.errors import UserError
from tests.data.test_clip_rows import load, packed, top, write  # noqa: F401

# ruff: noqa: F811
FILES = {"a.mp4": "clip", "a.depth.mp4": "near", "a.seg.mkv": "things"}
ROW = {"caption": "A cat.", "video": "a.mp4"}
BOTH = {"depth": "near", "seg": "things"}


def read(part):
    with open(part["path"]) as file:
        return file.read()[part.get("offset", 0) :][: part.get("length")]


def controls_in(data):
    (example,) = data.training.examples(range(len(data.training)))
    assert read(example.clips[0]) == "clip"
    return {name: read(part) for name, part in example.clips[0].get("controls", {}).items()}


@pytest.mark.parametrize(
    ("columns", "controls", "expected"),
    [
        ({"Seg Path": "a.seg.mkv", "depth": ["a.depth.mp4"]}, ["seg", "edge", "depth"], BOTH),
        ({"control_path": "a.seg.mkv", "blur": 0.3}, ["blur", "segmentation"], {"seg": "things"}),
        ({"wsm": {"control_path": "a.seg.mkv"}}, "wsm", {"wsm": "things"}),
        ({"lines": "a.seg.mkv"}, {"name": "edge", "column": "lines"}, {"edge": "things"}),
        ({"depth": "nowhere.mp4"}, None, {}),
    ],
)
def test_columns(load, top, columns, controls, expected):
    write(top, FILES | {"rows.jsonl": [ROW | columns]})
    assert controls_in(load(top / "rows.jsonl", controls=controls)) == expected


@pytest.mark.parametrize("path", ["clips", "clips/*.mp4", "a.tar"])
@pytest.mark.parametrize("expected", [BOTH, {"seg": "things"}, {}])
def test_files_beside_a_clip_are_its_controls_and_no_clips(load, top, path, expected):
    files = FILES | {"a.txt": "A cat."}
    write(top / "clips", files)
    write(top, {"a.tar": packed(files)})
    assert controls_in(load(top / path, controls=list(expected))) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"seg": "a.seg.mkv"}, r"line 1: nothing in the column 'depth'.*data\.controls"),
        ({"control_path": "a.seg.mkv"}, "line 1: nothing in the column 'depth'"),  # whose is it?
        ({"depth": "b.mp4"}, r"line 1: there is no depth control file .*b\.mp4.*starts from\.$"),
        ({"depth": 3}, "line 1: the depth control must be one path"),
    ],
)
def test_a_missing_control_names_its_row(load, top, columns, message):
    write(top, FILES | {"rows.jsonl": [ROW | columns]})
    with pytest.raises(UserError, match=message):
        load(top / "rows.jsonl", controls=["depth", "seg"])


def test_the_identity_follows_the_controls_but_not_their_folder(load, top):
    def identity(folder="here", controls="depth", **changed):
        files = FILES | {"a.txt": "A cat."} | changed
        return load(write(top / folder, files), controls=controls).identity

    first = identity()
    assert first == identity("there")
    assert first["data.path"] != identity(**{"a.depth.mp4": "farther"})["data.path"]
    others = [["edge", "depth"], [{"name": "edge", "preset": "low"}, "depth"], "depth", None]
    assert len({str(identity(controls=each)["data.controls"]) for each in others}) == 4
    assert identity(controls=None)["data.controls"] is None  # so older checkpoints resume


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (ClipData, {"controls": "normals"}, r"not one of edge \| blur"),
        (ClipData, {"controls": ["edge", "Edge"]}, "each control once"),
        (ClipData, {"controls": {"name": "seg", "preset": "low"}}, "preset has no effect"),
        (ClipData, {"controls": {"name": "edge", "preset": "none"}}, "presets of edge are"),
        (ClipData, {"controls": {"name": "edge", "chance": 0.5}}, r"rl\.control_dropout"),
        (ClipData, {"controls": "edge", "sound": True}, "generates no sound"),
        (ClipData, {"controls": "edge", "robot": {}}, "controls has no effect on a robot"),
        (ClipPairData, {"controls": "edge"}, "controls: no such key for this algorithm"),
        (SceneData, {"controls": "edge"}, "controls: no such key for this algorithm"),
    ],
)
def test_settings_that_cannot_work_are_refused(kind, settings, message):
    with pytest.raises(UserError, match=message):
        validate(kind, {"path": "rows"} | settings)
