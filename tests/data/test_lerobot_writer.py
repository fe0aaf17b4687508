"""What the writer leaves, against the arrays it was given and what LeRobot itself writes."""

import itertools
import json

import av
import numpy as np
import pyarrow.parquet
import pytest

from cosmos_ray.data.lerobot import writer
from cosmos_ray.data.lerobot.folder import INFO, Folder, read_table
from cosmos_ray.data.lerobot.writer import Writer
from cosmos_ray.errors import UserError
from cosmos_ray.models.robots.stretch import Stretch
from cosmos_ray.storage import copies, files_in, locate
from tests import robots
from tests.s3_server import BUCKET
from tests.support import SHARED_DATA

IMAGE = "observation.images.image"
TASKS = "Öffne die Tür.", "Close it.", "Öffne die Tür."


def episode(number, size=(16, 24)):
    rng, length = np.random.default_rng(number), (9, 1, 6)[number]
    frames = {
        "observation.state": rng.normal(number, 1, (length, 8)).astype(np.float32),
        "action": rng.normal(size=(length, 1)).astype(np.float32),
        "next.reward": rng.random(length, np.float32),
        "next.success": np.arange(length) == length - 1,
    }
    if size:
        colours = [robots.colour(number, at) for at in range(length)]
        ramp = np.arange(size[1])[:, None] * np.ones((size[0], 1, 3))
        frames[IMAGE] = (np.array(colours)[:, None, None] + ramp).astype(np.uint8)
    return frames


def record(root, size=(16, 24), until=3):
    recording = Writer(root, 10, "arm")
    for number in range(recording.episodes, until):
        recording.add(TASKS[number], episode(number, size))
    recording.close()
    return root


def contents(root):
    return {name: (root / name).read_bytes() for name in files_in(root)}


def read_back(root, size=(16, 24)):
    """Compares every episode that our reader finds, and gives their number."""
    folder, before = Folder(root / INFO), 0
    found = list(folder.episodes((IMAGE,) if size else ()))
    for number, each in enumerate(found):
        table, given = read_table(each.data).to_pydict(), episode(number, size)
        if size:
            camera = {"path": str(each.videos[IMAGE][0]), "time": 0, "period": 0.1}
            stretch, pictures = Stretch(1, 1, None, None, [camera]), given.pop(IMAGE).astype(int)
            for at in {0, each.length // 2, each.length - 1}:
                ((seen,),) = stretch.pictures(range(at, at + 1), "test")
                assert abs(seen - pictures[at]).mean() < 1.5
        steps = np.arange(each.length)
        given |= {
            "timestamp": np.float32(steps / 10),
            "frame_index": steps,
            "index": before + steps,
        }
        assert {folder.tasks()[index] for index in table.pop("task_index")} == {TASKS[number]}
        assert table.pop("episode_index") == [number] * each.length
        assert table == {
            name: (a[:, 0] if name == "action" else a).tolist() for name, a in given.items()
        }
        before += each.length
    return len(found)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return record(tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize("size", [(16, 24), (15, 21), None])
def test_the_reader_gets_back_what_was_added_across_chunks_and_lists(tmp_path, monkeypatch, size):
    monkeypatch.setattr(writer, "FILES_IN_A_CHUNK", 2)
    monkeypatch.setattr(writer, "EPISODES_IN_A_LIST", 1 if size else 2)
    record(tmp_path, size, until=2)
    assert read_back(record(tmp_path, size), size) == 3
    files = "chunk-000/file-000.parquet", "chunk-000/file-001.parquet", "chunk-001/file-000.parquet"
    assert files_in(tmp_path / "data") == [*files]
    assert files_in(tmp_path / "meta/episodes") == [*files[: 3 if size else 2]]


def test_a_plain_decoder_finds_frequent_key_frames_and_the_colours(whole):
    with av.open(whole / f"videos/{IMAGE}/chunk-000/file-000.mp4") as film:
        frames = list(film.decode(video=0))
    assert all(any(each.key_frame for each in frames[at : at + 4]) for at in range(6))
    seen = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    assert abs(seen - episode(0)[IMAGE].astype(int)).mean() < 2


def test_statistics_are_those_of_all_the_frames(whole):
    stats = json.loads((whole / "meta/stats.json").read_text())
    second = pyarrow.parquet.read_table(whole / "meta/episodes/chunk-000/file-000.parquet")
    for name in episode(0):
        rows = np.concatenate([episode(number)[name] for number in range(3)]).astype(float)
        rows = rows.reshape(-1, 3, 1, 1) / 255 if name == IMAGE else rows.reshape(16, -1)
        assert stats[name]["count"] == [16]
        for kind in ("min", "max", "mean", "std"):
            np.testing.assert_allclose(stats[name][kind], getattr(rows, kind)(0), atol=1e-12)
        low, high = np.quantile(rows, [0.1, 0.99], 0)
        if name == IMAGE:
            assert (stats[name]["q10"] <= low).all() and (stats[name]["q99"] >= high).all()
        else:
            np.testing.assert_allclose([stats[name]["q10"], stats[name]["q99"]], [low, high])
    median = np.quantile(episode(2)[IMAGE], 0.5, (0, 1, 2), method="inverted_cdf") / 255
    np.testing.assert_allclose(np.ravel(second[f"stats/{IMAGE}/q50"][2].as_py()), median)


def test_pandas_indexes_the_tasks_by_their_words(whole):
    tasks = pytest.importorskip("pandas").read_parquet(whole / "meta/tasks.parquet")
    assert tasks.to_dict() == {"task_index": {TASKS[0]: 0, TASKS[1]: 1}}


def test_the_layout_is_that_of_lerobot_whose_data_set_is_left_alone(tmp_path):
    if not (theirs := SHARED_DATA / "lerobot-v3/video").is_dir():
        pytest.skip("needs a data set that LeRobot wrote")
    recording = Writer(tmp_path, 10, None)
    for task in ("t0", "t1"):
        numbers = {"observation.state": np.zeros((10, 8)), "action": np.mgrid[:10, :7][0]}
        recording.add(task, {IMAGE: np.zeros((10, 64, 64, 3), np.uint8)} | numbers)
    assert {*files_in(theirs)} <= {*files_in(tmp_path)}
    for name in (name for name in files_in(theirs) if name.endswith(".parquet")):
        ours, wanted = (pyarrow.parquet.read_schema(root / name) for root in (tmp_path, theirs))
        assert ours.equals(wanted), name
    ours, wanted = (json.loads((root / INFO).read_text()) for root in (tmp_path, theirs))
    films = [each["features"][IMAGE].pop("info") for each in (ours, wanted)]
    assert ours == wanted and films[0].keys() <= films[1].keys()
    ours, wanted = (json.loads((r / "meta/stats.json").read_text()) for r in (tmp_path, theirs))
    for name, kind in itertools.product(wanted, wanted["action"]):
        assert np.shape(ours[name][kind]) == np.shape(wanted[name][kind])
        if name != IMAGE and kind[0] != "q":
            np.testing.assert_allclose(ours[name][kind], wanted[name][kind], atol=1e-6)
    (tmp_path / INFO).write_bytes((theirs / INFO).read_bytes())
    with pytest.raises(UserError, match="something other than a recording"):
        Writer(tmp_path, 10, None)


@pytest.mark.parametrize("moves", [0, 2, 7, 8, 9, 10, 11, 12])
def test_a_recording_cut_between_any_two_files_opens_and_goes_on(
    tmp_path, monkeypatch, whole, moves
):
    move_in, left = copies.move_in, iter(range(moves))

    def until_cut(file, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        move_in(file, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(copies, "move_in", until_cut)
        record(tmp_path)
    (tmp_path / ".draft").mkdir()
    (tmp_path / ".draft/half").write_text("written")
    kept = (moves + 1) // 6  # info.json, then six files an episode, of which the fourth lists it
    assert Writer(tmp_path, 10, "arm").episodes == kept
    assert not moves or read_back(tmp_path) == kept
    assert contents(record(tmp_path)) == contents(whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": np.zeros((9, 2))}, r"action is float32 \[2\], but float32 \[1\] in"),
        (
            {IMAGE: np.zeros((9, 8, 8, 3), np.uint8)},
            r"is video \[8, 8, 3\], but video \[16, 24, 3\]",
        ),
        ({"more": np.zeros(9)}, r"more is float32 \[1\], but absent"),
        ({"action": None}, "action is absent"),
        ({"action": np.zeros((8, 1))}, "must have one length"),
        ({"action": np.zeros((0, 1))}, "at least one"),
        ({IMAGE: np.zeros((9, 16, 24, 3))}, "Give bytes"),
        ({"next.reward": np.array([0] * 8 + [np.nan])}, "not finite in its row 8"),
        ({"index": np.zeros(9)}, "cannot be called 'index'"),
        ({"../up": np.zeros(9)}, "cannot be called"),
    ],
)
def test_an_episode_that_does_not_fit_changes_nothing(whole, change, message):
    before = contents(whole)
    frames = {name: each for name, each in (episode(0) | change).items() if each is not None}
    with pytest.raises(UserError, match=message):
        Writer(whole, 10, "arm").add("New.", frames)
    assert contents(whole) == before


def test_other_folders_rates_and_robots_are_refused(whole, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    packed = robots.write_episodes(tmp_path / "packed", robots.episodes_of(()), robot_type="arm")
    for root in (tmp_path, tmp_path / "notes.txt", packed):
        with pytest.raises(UserError, match="something other than a recording"):
            Writer(root, 10, "arm")
    for fps, robot in ((20, "arm"), (10, "car")):
        with pytest.raises(UserError, match=f"of arm at 10 fps, not of {robot} at {fps}"):
            Writer(whole, fps, robot)
    with pytest.raises(UserError, match="whole number"):
        Writer(tmp_path / "new", 12.5, "arm")


@pytest.mark.slow
@pytest.mark.usefixtures("s3")
def test_a_recording_on_s3_goes_on_and_equals_a_local_one(whole):
    root = record(locate(BUCKET) / "recording", until=1)
    assert contents(record(root)) == contents(whole)
