import gzip
import io
import json
import shutil
import tarfile

import pyarrow
import pyarrow.parquet
import pytest

from cosmos_ray.config.data import PairData, ReplyData
from cosmos_ray.config.sections import ValidationSettings
from cosmos_ray.data.dataset import load_dataset
from cosmos_ray.data.examples import read_checked
from cosmos_ray.errors import UserError
from tests.support import Transcriber, write_rows

REPLY = [{"role": "assistant", "content": "a"}]
EMBEDDED = {"type": "image", "data": "YWJj"}  # abc


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "set" / "m").mkdir(parents=True)
    for name in ("a b.png", "b.png", "c.mp4"):
        (folder / name).write_text(name)
    return folder.parent


def read(path, kind=ReplyData, **settings):
    return [checked.example for checked in read_checked(path, kind(path=str(path), **settings))]


def load(path, spool, validate=False):
    validation = ValidationSettings(enabled=validate)
    return load_dataset(ReplyData(path=str(path)), validation, bool, spool, Transcriber())


def asking(content, **columns):
    return {"messages": [{"role": "user", "content": content}, *REPLY]} | columns


def parts(folder, *pieces):
    kinds = {"png": "image", "mp4": "video"}
    return [
        {"type": kinds[piece[-3:]], "path": str(folder / "m" / piece)}
        if piece[-3:] in kinds
        else {"type": "text", "text": piece}
        for piece in pieces
    ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (asking("<image>\nq", image="m/b.png"), ["b.png", "q"]),
        (asking("q", Images=["m\\b.png"], video="m/c.mp4"), ["b.png", "c.mp4", "q"]),
        (
            asking("x<image>y<image>", images='["m/b.png", "m/a b.png"]'),
            ["x", "b.png", "y", "a b.png"],
        ),
        (asking("<image>\nq", video="m/c.mp4"), ["c.mp4", "q"]),
        (asking(["q", {"type": "image", "text": None}], images=["m/b.png"]), ["q", "b.png"]),
        (asking([{"type": "image", "image": "m/b.png"}], image="m/b.png"), ["b.png"]),
        (asking([{"type": "video", "path": "m/c.mp4", "fps": 2}]), ["c.mp4"]),
        (asking([{"type": "image_url", "image_url": {"url": "file://m/a%20b.png"}}]), ["a b.png"]),
        (
            {"prompt": "q", "answer": "a", "image": {"bytes": None, "path": "m/b.png"}},
            ["b.png", "q"],
        ),
    ],
)
def test_media_lands_in_its_place(folder, row, expected):
    (example,) = read(write_rows(folder / "a.jsonl", [row]))
    assert example.prompt == [{"role": "user", "content": parts(folder, *expected)}]
    assert example.replies == [REPLY]


def test_a_pairs_media_and_the_settings(folder, tmp_path):
    row = {"prompt": "q", "chosen": "a", "rejected": "b", "photo": "b.png", "video": "no file"}
    path, root = write_rows(tmp_path / "a.jsonl", [row]), str(folder / "m")
    (example,) = read(path, PairData, image_column="photo", video_column=None, media_root=root)
    assert (example.prompt[0]["content"], example.replies[0]) == (
        parts(folder, "b.png", "q"),
        REPLY,
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (asking("<image><image>", image="m/b.png"), "2 places for images .* lists 1"),
        (asking([{"type": "video"}]), "1 places for videos .* lists 0"),
        (asking("q", image="m/gone.png"), "no image file .*gone.png.*data.media_root"),
        (asking("q", video=["m/b.png", "m/a b.png"]), "m/b.png is one frame"),
        (asking([{"type": "video", "video": ["m/b.png"]}]), "must be one path"),
        (asking("q", image="m"), "empty or not a file"),
        (asking("q", image="https://example.invalid/a.png"), "example.invalid/a.png is a URL"),
        (asking("q", image="data:image/png;base64,???"), "not valid base64"),
        (asking("q", image={"path": "m/b.png", "offset": 2, "length": 9}), "not within"),
        ({"prompt": "q", "answer": [{"role": "assistant", "content": [EMBEDDED]}]}, "cannot show"),
    ],
)
def test_bad_media_is_named(folder, row, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{message}"):
        read(write_rows(folder / "a.jsonl", [row]))


def test_embedded_media_is_kept_once_and_fingerprinted(folder, tmp_path):
    (example,) = read(write_rows(folder / "a.jsonl", [asking("", image="data:x;base64,YWJj")]))
    assert example.prompt[0]["content"] == [EMBEDDED] and "YWJj" not in str(example.columns)
    identities, path = [], folder / "a.parquet"
    for data in (b"abd", b"abc"):
        table = pyarrow.Table.from_pylist([asking("", image={"bytes": data, "path": "x.png"})])
        pyarrow.parquet.write_table(table, path)
        identities.append(load(path, tmp_path / "spool").identity)
    assert identities[0] != identities[1]
    assert read(path)[0].prompt == example.prompt and "abc" not in str(read(path)[0].columns)


def shard(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, value in members.items():
            data = value if isinstance(value, bytes) else json.dumps(value).encode()
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


SAMPLES = {
    "README": b"about",
    "d/0.jpg": b"abc",
    "d/._0.jpg": b"a Mac's",
    "d/0.json": {"prompt": "q", "url": "site/0.jpg"},
    "d/0.txt": b"\xef\xbb\xbfa\r\n",
    "1.left.png": b"left",
    "1.right.png": b"right",
    "1.json": asking("<image><image>", images=["right.png", "1.left.png"]),
    "2.mp4": b"clip",
    "2.txt": b"a",
}


def test_a_shards_media_stays_in_the_tar(tmp_path):
    examples, raw = read(path := shard(tmp_path / "a.tar", SAMPLES)), path.read_bytes()
    shown = [
        [
            part.get("text") or raw[part["offset"] :][: part["length"]]
            for part in e.prompt[0]["content"]
        ]
        for e in examples
    ]
    assert shown == [[b"abc", "q"], [b"right", b"left"], [b"clip"]]
    assert all(example.replies == [REPLY] for example in examples)
    assert read(shard(tmp_path / "a.tar.gz", SAMPLES))[0].prompt[0]["content"][0] == EMBEDDED


def test_a_damaged_shard_is_named(tmp_path):
    raw = shard(tmp_path / "a.tar", SAMPLES).read_bytes()
    for content in (raw[:2048], raw[:2100], raw[:1538], b"text", gzip.compress(raw)[:-4]):
        (tmp_path / "a.tar").write_bytes(content)
        with pytest.raises(UserError, match=r"a.tar: .*(not a whole tar|cut short)"):
            read(tmp_path / "a.tar")
    with pytest.raises(UserError, match=r"sample 0: .*must follow each other"):
        read(shard(tmp_path / "a.tar", {"0.jpg": b"x", "1.jpg": b"y", "0.json": {}}))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("about", [{}, {"0.json": {"caption": "a\nb", "url": "site/x.jpg"}}])
def test_a_caption_is_the_reply_to_its_media_alone(tmp_path, ending, about):
    members = {"0.jpg": b"abc", "0.txt": f"a{ending}b{ending}".encode()} | about
    (example,) = read(shard(tmp_path / "a.tar.gz", members))
    assert example.prompt == [{"role": "user", "content": [EMBEDDED]}]
    assert example.replies == [[{"role": "assistant", "content": "a\nb"}]]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"7.jpg": b"x", "7.json": {"question": "q"}, "7.txt": b"a"}, "sample 7: .*prompt_column"),
        ({"7.json": b'{"prompt": }'}, "member 7.json: not valid JSON"),
        ({"7.jpg": b"x", "7.txt": b"caf\xe9"}, "member 7.txt, line 1: not utf-8"),
        ({"7.jpg": b"", "7.txt": b"a"}, "sample 7: .*is empty"),
        ({f"7.{n}.jpg": b"x" for n in range(4)}, "sample 7: over 3 members"),
    ],
)
def test_a_bad_sample_is_named(tmp_path, monkeypatch, members, message):
    monkeypatch.setattr("cosmos_ray.data.shards.MAX_MEMBERS", 3)
    with pytest.raises(UserError, match=f"a.tar, {message}"):
        read(shard(tmp_path / "a.tar", members))


def test_a_shard_holds_pairs(tmp_path):
    members = {"0.jpg": b"abc", "0.json": {"prompt": "q", "chosen": "a", "rejected": "b"}}
    (example,) = read(shard(tmp_path / "a.tar.gz", members), PairData)
    assert example.prompt[0]["content"] == [EMBEDDED, {"type": "text", "text": "q"}]
    assert [reply[0]["content"] for reply in example.replies] == ["a", "b"]


def test_a_folders_shards_are_read_only_if_they_are_alone(folder, tmp_path):
    shard(folder / "a.tar", SAMPLES)
    assert len(load(folder, tmp_path / "spool").training) == 3
    write_rows(folder / "a.jsonl", [asking("q")])
    assert len(load(folder, tmp_path / "spool").training) == 1


def test_a_changed_media_file_changes_the_identity(folder, tmp_path):
    path = write_rows(folder / "a.jsonl", [asking("q", image="m/b.png")])
    before = load(path, tmp_path / "spool").identity
    (folder / "m" / "b.png").write_text("a longer picture")
    assert load(path, tmp_path / "spool").identity != before
    shards = (shard(folder / "a.tar", {"0.jpg": data, "0.txt": b"a"}) for data in (b"x", b"y"))
    before, after = (load(path, tmp_path / "spool").identity for path in shards)
    assert before != after


def test_braces_name_shards(tmp_path):
    for name in ("s-08.tar", "s-09.tar", "s-10.tar"):
        shard(tmp_path / name, SAMPLES)
    assert len(load(tmp_path / "s-{09..10}.tar", tmp_path / "spool").training) == 6
    with pytest.raises(UserError, match=r"no file .*s-11.tar"):
        load(tmp_path / "s-{09..11}.tar", tmp_path / "spool")


def test_rows_differ_by_their_media_but_not_by_their_folder(folder, tmp_path):
    shard(folder / "a.tar", SAMPLES)
    write_rows(folder / "a.jsonl", [asking("q", image=f"m/{n}.png") for n in ("b", "a b")])
    moved = shutil.copytree(folder, tmp_path / "moved")
    for name in ("a.tar", "a.jsonl"):
        here, there = (load(top / name, tmp_path / "spool", True) for top in (folder, moved))
        assert (here.identity, len(here.validation)) == (there.identity, 1)


def test_a_set_with_a_manifest(tmp_path):
    turns = asking([{"type": "video", "video": "video_0"}, {"type": "text", "text": "q"}])
    for split, document in (
        ("train", {"conversations": turns["messages"]}),
        ("val", turns["messages"]),
    ):
        (top := tmp_path / "set" / split).mkdir(parents=True)
        (top / "m").mkdir()
        (top / "m" / "0.mp4").write_text(split)
        (top / "m" / "0.json").write_text(json.dumps(document))
        entry = {"id": 0, "media": "m/0.mp4", "conversation": "m/0.json"}
        (top / "meta.json").write_text(json.dumps([entry]))
    data = load(top.parent, tmp_path / "spool", validate=True)
    assert (len(data.training), len(data.validation)) == (1, 1)
    assert data.validation.examples([0])[0].prompt[0]["content"] == parts(top, "0.mp4", "q")
    (top / "m" / "0.json").unlink()
    with pytest.raises(UserError, match=r"meta.json, line 1, item 1: cannot read .*0.json"):
        load(top, tmp_path / "spool")


@pytest.mark.parametrize(("name", "text"), [("b.png", "q"), ("c.mp4", "<video>\nq")])
def test_a_manifests_media_joins_a_conversation_without_parts(folder, name, text):
    (folder / "m" / "0.json").write_text(json.dumps(asking(text)))
    entry = {"media": f"m/{name}", "conversation": "m\\0.json"}
    (example,) = read(write_rows(folder / "meta.json", [[entry]]))
    assert (example.prompt[0]["content"], example.replies) == (parts(folder, name, "q"), [REPLY])
    (folder / "m" / "0.json").write_text('{"conversations":\n[,]}')
    with pytest.raises(UserError, match=r"0.json, line 2: not valid JSON"):
        read(folder / "meta.json")
