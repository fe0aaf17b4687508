import csv
import gzip
import io
import json

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosmos_ray.config.data import DataSettings
from cosmos_ray.data.examples import read_checked
from cosmos_ray.errors import UserError
from cosmos_ray.storage import text

ROWS = [{"prompt": 'Café, "1"; 2\n+ 2?', "answer": "04"}, {"prompt": "b", "answer": "5"}]
EXPECTED = [(row["prompt"], row["answer"]) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(rows, delimiter=",", header=("prompt", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def read(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = read_checked(path, DataSettings(path=str(path), **settings))
    return [(row.example.prompt, row.example.reference) for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").rstrip()),
        ("a.jsonl", JSONL.replace("\n", "\r")),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.jsonl", JSONL.replace('"prompt"', '"Prompt "').replace('"answer"', '"ANSWER"')),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", JSONL),
        ("a.json", "\ufeff" + json.dumps(ROWS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.csv", as_csv(ROWS)),
        ("a.csv", as_csv(ROWS).replace("\r\n", "\n").replace("\n", "\r")),
        ("a.csv", "\ufeffsep=;\r\n" + as_csv(ROWS, ";") + ";\r\n\r\n"),
        ("a.csv", "Sums for class 3,\n\n" + as_csv(ROWS, header=(" Prompt", "Answer "))),
        ("a.csv", as_csv(ROWS[:1]) + as_csv(ROWS[1:])),
        ("a.csv", as_csv(ROWS, "\t").encode("utf-16")),
        ("a.JSONL.GZ", gzip.compress(JSONL.encode("utf-8-sig"))),
        ("a.jsonl.gz", JSONL),
        ("a.json.gz", gzip.compress(json.dumps(ROWS).encode("utf-16"))),
        ("a.csv.gz", gzip.compress(as_csv(ROWS, ";").encode())),
        ("a.tsv", as_csv(ROWS, "\t")),
        ("a.csv", as_csv(ROWS[:1]) + "\x1a" + as_csv(ROWS[1:]) + "\x1a"),
        ("a.csv", as_csv(ROWS[:1]) + "Answer,Prompt\n5,b\n"),
        ("a.csv", "Input,Output\n" + as_csv(ROWS)),
        ("a.csv", "```csv\n" + as_csv(ROWS, "|").replace("\r\n", "\n---|:---\n", 1) + "```"),
        ("a.json", pandas.DataFrame(ROWS).to_json()),
        ("a.json", json.dumps(pandas.DataFrame(ROWS).to_dict("list"))),
    ],
    ids=lambda value: value if value[:2] == "a." else "",
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, content):
    assert read(tmp_path / name, content) == EXPECTED


@pytest.mark.parametrize(
    ("header", "first"),
    [("prompt,a,b,answer", "Mouse?,Input,Output,A"), ("input,a,b,output", "Mouse?,Input,Answer,A")],
)
def test_a_first_row_that_holds_names_of_columns_is_a_row(tmp_path, header, first):
    rows = read(tmp_path / "a.csv", f"{header}\n{first}\nCat?,Pet,Pest,B\n")
    assert rows == [("Mouse?", "A"), ("Cat?", "B")]


def test_parquet_and_chats(tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    table = pyarrow.Table.from_pylist([{"prompt": chat, "answer": 0}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [(chat, 0)]
    assert read(tmp_path / "a.csv", as_csv([{"p": json.dumps(chat), "a": "0"}])) == [(chat, "0")]
    parts = [{"Role": "User", "content": [{"type": "text", "text": "hi"}]}]
    for name in ("a.jsonl", "a.json"):
        assert read(tmp_path / name, json.dumps({"prompt": parts})) == [(chat, None)]


def test_a_legacy_encoding_is_read_only_when_named(tmp_path):
    with pytest.raises(UserError, match=r"line 2: not utf-8.*data.encoding"):
        read(tmp_path / "a.csv", as_csv(ROWS).encode("cp1252"))
    assert read(tmp_path / "a.csv", encoding="cp1252") == EXPECTED


CELL = st.text('ab,;"\t|\n é\u2028', min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_text_survives_csv_and_jsonl(tmp_path_factory, pairs, delimiter):
    folder, rows = tmp_path_factory.getbasetemp(), [{"prompt": p, "answer": a} for p, a in pairs]
    assert read(folder / "any.csv", as_csv(rows, delimiter)) == pairs
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert read(folder / "any.jsonl", lines) == pairs


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "cut', "line 4: not valid JSON"),
        (
            "a.jsonl",
            '{"question": "q"}',
            "line 1: nothing in the column 'prompt'; the row has question",
        ),
        ("a.jsonl", '{"prompt": " "}', "line 1: nothing in the column"),
        ("a.jsonl", r'{"prompt": "cut \ud83d"}', "half of a character"),
        ("a.jsonl", '{"prompt": 5}', "must be text or a list of messages"),
        ("a.jsonl", '{"prompt": [{"from": "elf"}]}', "needs a `role`"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": [{"audio": 1}]}]}', "must be text"),
        ("a.jsonl", JSONL + "7", "line 3: a row must be an object"),
        ("a.jsonl", '{"prompt": "p", "x": ' + "[" * 40 + "]" * 40 + "}", "deeper than 32"),
        ("a.jsonl", '{"x": ' + "[" * 9000, "nested too deeply"),
        ("a.jsonl", "x" * 10_001, "line 1: over 10000 characters"),
        ("a.json", '[\n{"prompt": "p"},\n]', "line 3: not valid JSON"),
        ("a.csv", "prompt,answer\n1,2\nwhat, then,3\n", "line 3: 3 cells under 2 columns"),
        ("a.csv", 'prompt,answer\n"open,2\nb,3\n', "line 2: not valid CSV"),
        ("a.csv", "question,answer\n", "no header with the column 'prompt'"),
        ("a.csv", "prompt,Prompt\n", "two columns have one name"),
        ("a.json", '[\n{"prompt": "p"},\n{"prompt": 5}]', "line 3, item 2: a prompt must"),
        ("a.json", '[{"prompt": "p"}', "line 1: not valid JSON"),
        ("a.json", b'[\n{"prompt": "caf\xe9"}]', "line 2: not utf-8"),
        ("a.json", json.dumps([{"prompt": "x" * 10_001}]), "line 1: over 10000 characters"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "both 'train' and 'test' hold rows"),
        ("a.json", json.dumps({"all": [{"q": "x" * 999}] * 11}), "If 'all' holds the rows"),
        ("a.json", json.dumps({n: {"prompt": "x" * 999} for n in range(11)}), "them in a list"),
        ("a.json", f"```json\n{JSONL}```", "line 1: not valid JSON: .* near '```json"),
        ("a.jsonl", JSONL + "// note", "line 3: not valid JSON: .* near '// note'"),
        ("a.csv", "instruction,output\n,a\n", "line 2: nothing in the column 'instruction'"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cut short or corrupt"),
        ("a.csv.gz", gzip.compress(b"prompt\na\n")[:-8] + bytes(8), "cut short or corrupt"),
        ("a.parquet", "text", "not valid Parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.csv", b"PK\3\4\x14\0", "Excel"),
        ("a.csv", "prompt,answer\nRead this.\nWhy?,1\n", "line 2: 'Read this.' is one cell"),
        ("a.csv", "prompt;answer\np;12.000\n", "line 2: .*may mean 12000 or 12.000"),
        ("a.csv", "prompt;answer\np;1,234\n", "line 2: .*may mean 1234 or 1.234"),
        ("a.xlsx", "text", "unknown kind of data file"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(text, "MAX_ROW_CHARACTERS", 10_000)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


VALUE = st.recursive(
    st.none() | st.floats(allow_nan=False) | st.integers() | st.text('a"\\]},\n😀', max_size=40),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


@given(st.lists(VALUE, min_size=1, max_size=3), st.integers(1, 50), st.sampled_from([None, 1]))
def test_json_reads_the_same_wherever_its_chunks_end(tmp_path_factory, values, chunk, indent):
    rows = [{"x": value, "prompt": "p"} for value in values]
    path = tmp_path_factory.getbasetemp() / "any.json"
    whole = (json.dumps(v, indent=indent) for v in (rows, {"n": 1e-300, "data": rows, "z": [1]}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_CHARACTERS", chunk)
        for content in (*whole, "\n".join(json.dumps(row, indent=indent) for row in rows)):
            path.write_text(content)
            checked = read_checked(path, DataSettings(path=str(path)))
            assert [row.example.columns for row in checked] == rows


@given(st.sampled_from(["a.jsonl", "a.json", "a.csv", "a.jsonl.gz"]), st.data())
def test_a_damaged_file_gives_rows_or_a_named_error(tmp_path_factory, name, data):
    whole = {".json": json.dumps({"data": ROWS}), ".csv": as_csv(ROWS)}.get(name[1:], JSONL)
    raw = gzip.compress(whole.encode(), mtime=0) if name.endswith(".gz") else whole.encode()
    at, length = data.draw(st.integers(0, len(raw))), data.draw(st.sampled_from([0, 1, 999]))
    damage = data.draw(st.sampled_from([b"", b"\0", b"\xff", b'"', b"\n", b",", b"]", b"{"]))
    try:
        rows = read(tmp_path_factory.getbasetemp() / name, raw[:at] + damage + raw[at + length :])
    except UserError as error:
        assert name in str(error)
    else:
        assert all(isinstance(prompt, str) and prompt for prompt, _ in rows)


PLUGIN = """
def rows(path):
    for line in path.read_text().splitlines():
        q, a = line.split("|")
        yield {"q": q, "a": a}

def rename(row):
    return {"prompt": row["q"], "answer": row["a"]} if row["a"] != "drop" else None

def wrong(row):
    return [row]
"""


def test_a_users_reader_and_transform(tmp_path):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    own = {"reader": f"{plugin}:rows", "transform": f"{plugin}:rename"}
    assert read(tmp_path / "a.qa", "x|1\ny|drop\nz|3", **own) == [("x", "1"), ("z", "3")]
    assert read(tmp_path / "a.csv", "q;a\nx;1\n", transform=own["transform"]) == [("x", "1")]
    with pytest.raises(UserError, match=r"a.qa, row 2: data.reader .*mine.py, line 4"):
        read(tmp_path / "a.qa", "x|1\ny", **own)
    with pytest.raises(UserError, match=r"a.jsonl, line 1: data.transform .*mine.py, line 8"):
        read(tmp_path / "a.jsonl", JSONL, transform=own["transform"])
    with pytest.raises(UserError, match="must return a dict or None"):
        read(tmp_path / "a.jsonl", transform=f"{plugin}:wrong")
