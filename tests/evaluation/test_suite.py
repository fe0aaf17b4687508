import json
import re
import shutil
import threading
from contextlib import contextmanager

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpi_client import msgpack_numpy
from scipy.stats import binomtest
from websockets.sync.server import serve

from cosmos_ray.cli.main import main
from cosmos_ray.data.lerobot.writer import Writer
from cosmos_ray.errors import UserError
from cosmos_ray.evaluation.suite import served
from cosmos_ray.evaluation.suite.scoring import wilson
from cosmos_ray.models.robots.stretch import pictures_of
from cosmos_ray.video import read_frames
from tests.policies import COUNTER, outcomes, play
from tests.services import free_ports
from tests.support import ROOT
from tests.user_simulators import noted


def counter(folder, **args):
    args = json.dumps({"log": str(folder / "log"), **args})
    return ["--suite", COUNTER, "--simulator-args", args, "--max-steps=5", "--image-height=16"]


def results(folder):
    return json.loads((folder / "results.json").read_text())


def rows_of(folder):
    return pyarrow.parquet.read_table(sorted(folder.glob("data/*/*.parquet"))).to_pydict()


@given(st.integers(1, 500), st.floats(0, 1))
def test_the_interval_is_wilsons(count, share):
    stock = binomtest(successes := round(count * share), count).proportion_ci(method="wilson")
    assert wilson(successes, count) == pytest.approx(tuple(stock), abs=1e-9)


def test_eval_writes_success_by_task_and_videos(tmp_path, capsys):
    words = [*counter(tmp_path), "--scripted", "--tasks=0,2", "--starts=0-3", "--videos=1"]
    out = tmp_path / "out"
    assert play("eval", out, *words) == 0
    found = results(out)
    assert (found["episodes"], found["success_rate"]) == (8, 0.75)
    assert [(t["task"], t["prompt"], t["successes"]) for t in found["tasks"]] == [
        (0, "count 0", 3),
        (2, "count 2", 3),
    ]
    assert found["tasks"][0]["interval"] == pytest.approx([0.3006, 0.9544], abs=1e-4)
    videos = sorted((out / "videos").iterdir())
    assert [each.name for each in videos] == [f"task0{n}_start000_success.mp4" for n in (0, 2)]
    assert read_frames(str(videos[0]), "").frames.mean((1, 2, 3)) == pytest.approx([0, 60], abs=3)
    said = capsys.readouterr().out
    assert "1/8 episodes" in said and "3/4    75.0%  30.1% to  95.4%      0.75  count 2" in said


def test_max_samples_covers_the_tasks_evenly_and_a_rerun_plays_only_the_rest(tmp_path):
    words = [*counter(tmp_path), "--scripted", "--tasks=0-2", "--starts=0-1"]
    play("eval", out := tmp_path / "out", *words, "--max-samples=4")
    assert sorted(noted(tmp_path / "log", "reset")) == [(0, 0), (0, 1), (1, 0), (2, 0)]
    ledger = out / "episodes.jsonl"
    ledger.write_bytes(b"\xef\xbb\xbf" + ledger.read_bytes().replace(b"\n", b"\r\n\r\n"))
    play("eval", out, *words)
    play("eval", out, *words)
    assert noted(tmp_path / "log", "reset")[4:] == [(1, 1), (2, 1)]
    play("eval", out, *words, "--max-samples=2")
    assert (results(out)["episodes"], len(outcomes(out))) == (2, 6)
    with pytest.raises(UserError, match="played with another max_steps"):
        play("eval", out, *words, "--max-steps=9")
    assert len(outcomes(out)) == 6


@pytest.mark.parametrize("name", ["results.json", "settings.json", "episodes.jsonl"])
def test_someone_elses_file_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match=f"has another {name}"):
        play("eval", tmp_path, "--suite=push", "--scripted")
    assert (tmp_path / name).read_text() == '{"mine": 1}'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("% 256, np.uint8", "% 256, float", r"must be uint8 \[height, width, 3\]. It is float64"),
        ("return Step(float", "return (float", "must return a .*Step"),
        ('("observation/state",), 5', '"observation/state", 5', "must be tuples of keys"),
    ],
)
def test_a_mistake_in_a_users_simulator_is_named(tmp_path, old, new, message):
    source = (ROOT / "tests/user_simulators.py").read_text()
    (file := tmp_path / "mine.py").write_text(source.replace(old, new))
    with pytest.raises(UserError, match=message):
        play("eval", tmp_path / "out", *counter(tmp_path), f"--suite={file}:Counter", "--scripted")


def test_episodes_of_an_edited_simulator_are_not_taken_for_finished(tmp_path):
    shutil.copy(ROOT / "tests/user_simulators.py", file := tmp_path / "mine.py")
    words = [*counter(tmp_path), f"--suite={file}:Counter", "--scripted", "--starts=0"]
    play("eval", tmp_path / "out", *words)
    file.write_text(file.read_text().replace("3 + self", "4 + self"))
    with pytest.raises(UserError, match="another version of the simulator's file"):
        play("eval", tmp_path / "out", *words)


def test_a_simulators_error_is_no_failed_episode_and_a_rerun_plays_it(tmp_path, capsys):
    words = [*counter(tmp_path, faults={"1": "raise"}), "--scripted", "--starts=0-2", "--retries=0"]
    out = tmp_path / "out"
    assert play("eval", out, *words) == 1
    assert [results(out)[key] for key in ("episodes", "success_rate", "simulator_errors")] == [
        2,
        1,
        1,
    ]
    assert "lost 1 of 3 episodes, which are not counted: OSError" in capsys.readouterr().err
    assert play("eval", out, *words) == 0
    assert [results(out)[key] for key in ("episodes", "simulator_errors")] == [3, 0]


@contextmanager
def openpi_server(answer, metadata=None):
    """As OpenPI's own, with its codec. `answer` may close the connection."""

    def converse(socket):
        socket.send(msgpack_numpy.packb(metadata or {}))
        for frame in socket:
            if (reply := answer(msgpack_numpy.unpackb(frame), socket)) is not None:
                socket.send(reply if isinstance(reply, str) else msgpack_numpy.packb(reply))

    with serve(converse, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.socket.getsockname()[1]}"


def test_another_server_is_sent_what_a_robot_has_and_may_drop_a_connection(tmp_path, monkeypatch):
    monkeypatch.setattr(served, "PAUSES_S", [0])
    seen = []

    def answer(sent, socket):
        seen.append(sent)
        return socket.close() if len(seen) == 2 else {"actions": np.array([[1.0], [1], [-9]])}

    with openpi_server(answer) as address:
        words = [*counter(tmp_path), "--policy-address", address, "--starts=1", "--action-steps=2"]
        words += ["--camera-keys", "observation/image"]
        play("eval", tmp_path / "out", *words)
    assert outcomes(tmp_path / "out") == [(0, 1, True, 4)]
    assert [each["observation/state"][0] for each in seen] == [0, 2, 2]
    assert seen[0]["observation/image"].shape == (16, 16, 3) and seen[0]["prompt"] == "count 0"


def test_a_servers_complaint_ends_the_evaluation_and_counts_no_episode(tmp_path):
    with (
        openpi_server(lambda sent, socket: socket.send("KeyError: 'top'") or socket.close()) as at,
        pytest.raises(UserError, match="the server says: \"KeyError: 'top'"),
    ):
        play("eval", tmp_path / "out", *counter(tmp_path), "--policy-address", f"http://{at}")
    assert not (tmp_path / "out/episodes.jsonl").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--suite libero_spacial --scripted", "Did you mean libero_spatial"),
        (
            "--suite LIBERO-Goal --scripted --tasks 3-10",
            "--tasks: this simulator has 0 to 9, and no 10",
        ),
        ("--suite libero_10 --scripted --starts 50", "--starts: this simulator has 0 to 49"),
        ("--suite push --scripted --starts few", "--starts: write numbers and ranges"),
        ("--suite none.py:Mine --scripted --dry-run", "--suite: there is no file .*none.py"),
        ('--suite push --scripted --runtime-env {"py_exectuable":"x"}', "mean py_executable"),
        ('--suite push --scripted --runtime-env {"env_vars":{"A":1}}', "--runtime-env: .*env_vars"),
        ("--suite push", "Give one of --checkpoint-path"),
        ("--suite push --scripted --num-steps 3", "--num-steps has no effect without"),
        ("--suite push --scripted --simulators 0", "--simulators: .*greater than or equal to 1"),
        ("--suite push --checkpoint-path no/such/../policy", "there is no folder"),
        ("--suite push --policy-address ws://127.0.0.1:PORT", "no policy answers at"),
    ],
)
def test_a_mistake_is_named_before_ray_starts(tmp_path, capsys, words, message):
    words = words.replace("PORT", str(free_ports(1)[0])).split()
    assert main(["eval", "-o", str(tmp_path / "out"), *words]) == 2
    assert not (tmp_path / "out").exists()
    assert re.search(message, capsys.readouterr().err)


def test_record_keeps_each_view_with_the_command_that_followed_it(tmp_path):
    play("record", out := tmp_path / "out", *counter(tmp_path), "--scripted", "--starts=0-3")
    rows = rows_of(out)
    assert np.ravel(rows["observation.state"]).tolist() == [*range(3), *range(4), *range(5)]
    assert np.flatnonzero(rows["next.success"]).tolist() == [2, 6, 11]
    assert np.ravel(rows["action"]).tolist() == [1] * 12
    film = min(out.glob("videos/observation.images.image/*/*.mp4"))
    frames = pictures_of({"path": str(film), "time": 0, "period": 0.2}, range(3), "")
    assert [each.mean() for each in frames] == pytest.approx([0, 20, 40], abs=2)
    play(
        "record",
        tmp_path / "all",
        *counter(tmp_path),
        "--scripted",
        "--starts=3",
        "--keep-failures",
    )
    assert rows_of(tmp_path / "all")["next.success"] == [False] * 5
    with pytest.raises(UserError, match="No episode succeeded"):
        play("record", tmp_path / "none", *counter(tmp_path), "--scripted", "--starts=3")


@pytest.mark.parametrize("episodes", [0, 1])
def test_a_recording_that_is_cut_short_ends_with_each_case_once(tmp_path, monkeypatch, episodes):
    words, add = [*counter(tmp_path), "--scripted", "--starts=0-2"], Writer.add

    def full_disk(writer, *args):
        if writer.episodes == episodes:
            raise OSError("No space left on device")
        add(writer, *args)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Writer, "add", full_disk)
        play("record", tmp_path / "out", *words)
    play("record", tmp_path / "out", *words)
    assert np.bincount(rows_of(tmp_path / "out")["episode_index"]).tolist() == [3, 4, 5]


def test_a_recording_whose_episodes_were_deleted_is_made_again(tmp_path):
    words = [*counter(tmp_path), "--scripted", "--starts=0-2"]
    play("record", out := tmp_path / "out", *words)
    for name in ("data", "meta", "videos"):
        shutil.rmtree(out / name)
    play("record", out, *words)
    assert len(rows_of(out)["action"]) == 3 + 4 + 5


def test_gymnasium_judges_the_return_at_a_limit_that_the_user_sets(tmp_path, capsys):
    pytest.importorskip("gymnasium")
    words = ["--suite=gym:CartPole-v1", "--starts=0", "--max-steps=4", "--videos=0"]
    words += ["--simulator-args", '{"success_return": 4, "render_mode": null}']
    with openpi_server(lambda *_: {"actions": np.eye(2)}, {"fps": 20}) as address:
        play("eval", tmp_path, *words, "--policy-address", address)
    assert outcomes(tmp_path) == [(0, 0, True, 4)]
    assert "the policy's fps is 20, and the simulator takes 50" in capsys.readouterr().out


def test_the_quick_starts_demonstrations_are_what_record_writes(tmp_path):
    words = "--suite push --scripted --starts 500-507 --keys observation/state --lanes 1"
    play("record", tmp_path / "push", *words.split())
    found, shipped = rows_of(tmp_path / "push"), rows_of(ROOT / "recipes/data/push")
    for name in ("observation.state", "action", "episode_index"):
        np.testing.assert_allclose(found[name], shipped[name], atol=1e-5)


@pytest.mark.runs
def test_a_policys_episodes_are_recorded_as_eval_plays_them(tmp_path, pusher):
    words = ["--suite=push", "--checkpoint-path", pusher, "--starts=0-5"]
    play("eval", tmp_path / "eval", *words)
    play("record", tmp_path / "data", *words, "--keep-failures", "--keys", "observation/state")
    assert outcomes(tmp_path / "data/.recording") == outcomes(tmp_path / "eval")
    lengths = np.bincount(rows_of(tmp_path / "data")["episode_index"])
    assert sorted(lengths) == sorted(steps for *_, steps in outcomes(tmp_path / "eval"))
    with pytest.raises(UserError, match="played with another num_steps"):
        play("eval", tmp_path / "eval", *words, "--num-steps=2")
    with pytest.raises(UserError, match="--seed has no effect"):
        play("eval", tmp_path / "other", *words, "--seed=1", "--deterministic-seed")
