"""Models, data, checkpoints and exports on a real S3 server."""

import json
import os
import shutil
import tarfile
import threading

import pyarrow
import pyarrow.parquet
import pytest

from cosmos_ray.checkpoint.store import find_checkpoint
from cosmos_ray.cli.main import main
from cosmos_ray.config.data import ReplyData
from cosmos_ray.config.sections import ModelSource, ValidationSettings
from cosmos_ray.data.dataset import load_dataset
from cosmos_ray.errors import UserError
from cosmos_ray.media import read_image
from cosmos_ray.models.source import fingerprint, model_folder
from cosmos_ray.storage import files_in, locate, names_in
from cosmos_ray.storage.lease import lease
from cosmos_ray.storage.s3_client import LEAST_PATIENCE_S, patience
from tests import support, vision
from tests.s3_server import BUCKET, SECRET, download, dropping_proxy, upload
from tests.services import free_ports
from tests.support import Transcriber, assert_same_weights, recorded, train

pytestmark = [pytest.mark.runs, pytest.mark.usefixtures("s3")]
RUN = ["rl.max_steps=4", "rl.save_every=1"]


@pytest.fixture
def url(tmp_path):
    return f"{BUCKET}/{tmp_path.name}"


@pytest.fixture(scope="module")
def local(tmp_path_factory, tiny_model):
    recipe = support.write_recipe(tmp_path_factory.mktemp("local"), tiny_model)
    return train(recipe, *RUN).output_dir


def test_a_run_on_s3_stops_resumes_and_exports_as_a_local_one(
    recipe, local, url, tiny_model, tmp_path
):
    run = locate(f"{url}/a [run]*é")
    places = [f"model.path={upload(tiny_model, f'{url}/model')}", f"job.output_dir={run}"]
    places.append(f"data.path={upload(tmp_path, f'{url}/data')}/rows.jsonl")
    assert not train(recipe, *RUN, *places, progress=Transcriber(stop_after=2)).finished
    assert train(recipe, *RUN, *places).output_dir == run
    assert_same_weights(run, local)
    assert recorded(run) == recorded(local)

    def lasting(folder):
        return [name for name in files_in(folder) if not name.startswith("tensorboard")]

    assert lasting(run) == lasting(local) and len(files_in(run / "tensorboard")) > 0
    assert b"Finished at step 4 of 4" in (run / "report.html").read_bytes()
    assert not any(SECRET.encode() in (run / name).read_bytes() for name in files_in(run))

    for target in (f"{url}/again", tmp_path / "again"):
        assert main(["export", str(run), "-o", f"{target}/export"]) == 0
        assert_same_weights(target, local)
    follower = train(recipe, f"model.path={run}", "rl.optimizer.lr=0").output_dir
    assert_same_weights(follower, local)


def test_an_adapter_on_s3_starts_another_run(recipe, url, tiny_model, tmp_path):
    model = f"model.path={upload(tiny_model, f'{url}/model')}"
    train(recipe, model, "rl.adapters={rank: 2, export: adapter}", f"job.output_dir={url}/lora")
    assert main(["export", f"{url}/lora", "-o", f"{tmp_path}/merged/export", "--merged"]) == 0
    second = train(recipe, model, f"rl.adapters.path={url}/lora", "rl.optimizer.lr=0")
    assert_same_weights(second.output_dir, tmp_path / "merged")


def test_a_nodes_copy_of_a_model_follows_the_original(url, tiny_model, tmp_path):
    source = ModelSource(path=upload(tiny_model, url))
    assert not list(model_folder(source, weights=False).glob("*.safetensors"))
    first = (model_folder(source) / "model.safetensors").stat().st_ino
    assert (model_folder(source) / "model.safetensors").stat().st_ino == first
    upload(other := support.write_model(tmp_path / "other", seed=1), url)
    assert fingerprint(model_folder(source)) == fingerprint(other) != fingerprint(tiny_model)
    (locate(url) / "model.safetensors").unlink()
    with pytest.raises(UserError, match=f"no {url}/model.safetensors"):
        model_folder(source)


@pytest.mark.parametrize(
    "name", ["", "train.jsonl", "more/*.parquet", "more/{a,b}.parquet", "more/c.csv", "more/d.tar"]
)
def test_data_and_its_media_read_as_they_do_from_a_disk(url, tmp_path, name):
    data = tmp_path / "data"
    (data / "more").mkdir(parents=True)
    for seed in range(3):
        vision.write_image(data / f"{seed}.png", 8, 8, seed)
    rows = [{"prompt": f"{n}?", "completion": "a", "image": f"{n}.png"} for n in range(3)]
    support.write_rows(data / "train.jsonl", rows)
    support.write_rows(data / "test.jsonl", rows[:1])
    for part, row in zip("ab", rows, strict=False):
        table = pyarrow.Table.from_pylist([row | {"image": f"../{row['image']}"}])
        pyarrow.parquet.write_table(table, data / "more" / f"{part}.parquet")
    (data / "more" / "._a.parquet").write_bytes(b"what macOS leaves beside a file")
    (data / "more" / "c.csv").write_bytes(
        b"\xef\xbb\xbfPrompt;Completion;Image\r\n1?;a;..\\1.png\r\n"
    )
    (tmp_path / "2.json").write_text(json.dumps(rows[2]))
    with tarfile.open(data / "more" / "d.tar", "w") as shard:
        for member in (tmp_path / "2.json", data / "2.png"):
            shard.add(member, member.name)

    def contents(root, spool):
        settings = ReplyData(path=f"{root}/{name}")
        loaded = load_dataset(settings, ValidationSettings(), bool, tmp_path / spool, Transcriber())
        examples = loaded.training.examples(range(len(loaded.training)))
        pictures = [read_image(e.prompt[0]["content"][0], e.origin).tobytes() for e in examples]
        return loaded.identity, [e.origin.removeprefix(str(root)) for e in examples], pictures

    expected = contents(upload(data, url) and data, "here")
    shutil.rmtree(data)
    assert contents(url, "there") == expected


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("job.output_dir=s3://absent/run", "s3://absent/run.*no such bucket"),
        ("job.output_dir=s3://me:hidden/x@bucket/run", "keys in a URL"),
        ("job.output_dir=s3://", "not s3://BUCKET/PATH"),
        (f"model.path={BUCKET}/nothing", "model.path: s3://bucket/nothing is not a model"),
        (f"data.path={BUCKET}/nothing.jsonl", "data.path: there is no file or folder s3://"),
        ("AWS_SECRET_ACCESS_KEY=hidden", "Check the name, and AWS_ACCESS_KEY_ID"),
        ("AWS_ENDPOINT_URL=http://127.0.0.1:{port}", "Check AWS_ENDPOINT_URL"),
    ],
)
def test_mistakes_are_named(recipe, url, monkeypatch, setting, message):
    if setting.startswith("AWS"):
        monkeypatch.setenv(*setting.format(port=free_ports(1)[0]).split("="))
        setting = f"job.output_dir={url}"
    with pytest.raises((UserError, OSError), match=message) as caught:
        train(recipe, setting)
    assert "hidden" not in str(caught.value)


def test_two_runs_cannot_hold_one_folder(recipe, url):
    with lease(locate(url), print), pytest.raises(UserError, match="another run is using"):
        train(recipe, f"job.output_dir={url}")
    taken = locate(url) / "once"
    taken.write_bytes(b"1", exclusive=True)
    with pytest.raises(FileExistsError):
        taken.write_bytes(b"2", exclusive=True)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(recipe, local, url):
    run = train(recipe, *RUN, f"job.output_dir={url}", progress=Transcriber(stop_after=3))
    shard = run.output_dir / "checkpoints/iter_000003/trainer/__0_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    train(recipe, *RUN, f"job.output_dir={url}", progress=(progress := Transcriber()))
    assert f"resuming from {url}/checkpoints/iter_000002" in progress.lines
    assert "damaged_iter_000003" in names_in(run.output_dir / "checkpoints")
    assert_same_weights(url, local)


def test_a_large_download_outlives_a_dropped_connection(url, tmp_path, monkeypatch):
    (large := locate(url) / "large").write_bytes(content := os.urandom(60 * 2**20))
    with dropping_proxy(os.environ["AWS_ENDPOINT_URL"], after_bytes=2**24) as (address, dropped):
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        large.download(tmp_path / "large")
    assert dropped.is_set() and (tmp_path / "large").read_bytes() == content


class Cutter(Transcriber):
    """Cuts S3 off as the second step's checkpoint is being written."""

    def __init__(self, server):
        super().__init__()
        self._server, self.is_cut = server, threading.Event()

    def doing(self, activity):
        if activity == "step 3: loading its rows":
            self._server.cut()
            self.is_cut.set()


@pytest.mark.slow
def test_an_outage_is_waited_out(recipe, local, url, s3):
    progress = Cutter(s3)
    mending = threading.Thread(target=lambda: progress.is_cut.wait(60) and s3.start())
    mending.start()
    run = train(recipe, *RUN, f"job.output_dir={url}", progress=progress).output_dir
    mending.join()
    assert progress.is_cut.is_set() and recorded(run) == recorded(local)
    assert_same_weights(run, local)


def test_patience_begins_with_the_first_answer(url, s3):
    with patience(60):
        (file := locate(url) / "file").write_text("kept")
        s3.cut()
        (mending := threading.Timer(LEAST_PATIENCE_S + 1, s3.start)).start()
        assert file.read_bytes() == b"kept"
    mending.join()


@pytest.mark.slow
def test_a_long_outage_ends_the_run_and_spares_the_last_checkpoint(
    recipe, local, url, s3, tmp_path, monkeypatch
):
    settings = [*RUN, f"job.output_dir={url}", "rl.keep_model_last=1"]
    with pytest.raises(Exception, match="S3 has not answered"):
        train(recipe, *settings, "cluster.storage_timeout_s=1", progress=Cutter(s3))
    s3.start()
    monkeypatch.setenv("COSMOS_RAY_STORAGE_TIMEOUT_S", "60")  # it is slow to find its volumes
    monkeypatch.setattr("cosmos_ray.storage.lease.EXPIRY_S", 1)  # the run could not unlock
    find_checkpoint(download(url, tmp_path / "copy")).verify()
    assert_same_weights(train(recipe, *settings).output_dir, local)
