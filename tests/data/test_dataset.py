import pickle
import tracemalloc

import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest

from cosmos_ray.config.data import DataSettings, PairData, ReplyData
from cosmos_ray.config.sections import ValidationSettings
from cosmos_ray.data.dataset import load_dataset
from cosmos_ray.data.files import training_files
from cosmos_ray.errors import UserError
from tests import support
from tests.benchmarks import memory
from tests.support import sums, write_rows


def load(tmp_path, path, validation=None, progress=None, **settings):
    validation = ValidationSettings(enabled=validation is not None, **validation or {})
    data, progress = DataSettings(path=str(path), **settings), progress or support.Transcriber()
    return load_dataset(data, validation, lambda _: True, tmp_path / "spool", progress)


def prompts_in(rows):
    return [example.prompt for example in rows.examples(range(len(rows)))]


def test_a_folder_gives_its_splits(tmp_path):
    (folder := tmp_path / "set").mkdir()
    write_rows(folder / "train-0.jsonl", sums(9)[:3])
    write_rows(folder / "Train-1.jsonl", sums(9)[3:5])
    write_rows(folder / "sums_test.jsonl", sums(9)[4:])
    (folder / "LICENSE").touch()
    progress = support.Transcriber()
    data = load(tmp_path, folder, {"max_samples": 3}, progress)
    assert (len(data.training), prompts_in(data.validation)) == (5, ["4+4=", "5+5=", "6+6="])
    assert "1 validation prompts are in the training data" in progress.text
    assert len(load(tmp_path, folder / "*-?.jsonl").training) == 5
    with pytest.raises(UserError, match="no file is named for the split dev"):
        load(tmp_path, folder, split="dev")
    with pytest.raises(UserError, match="is training data"):
        load(tmp_path, folder, {"data": {"split": "train"}})


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("{9..10}", "9 10"),
        ("{10..09}", "10 09"),
        ("{a,{9..10}}", "a 9 10"),
        ("{0,1}{9,0}", "09 00 19 10"),
        ("{a,1*}", "a 10 19"),
        ("{b}", "{b}"),
    ],
)
def test_patterns_name_files_as_a_shell_does(tmp_path, pattern, names):
    for name in ("a", "00", "09", "9", "10", "19", "{b}"):
        (tmp_path / f"{name}.csv").touch()
    files = training_files(DataSettings(path=f"{tmp_path}/{pattern}.csv"))
    assert [file.stem for file in files] == names.split()


def test_a_pattern_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("cosmos_ray.data.files.MAX_PATTERN_NAMES", 10)
    with pytest.raises(UserError, match="over 10 names"):
        load(tmp_path, tmp_path / "{0..999999999999}.tar")


def test_an_empty_file_is_noticed(tmp_path):
    write_rows(tmp_path / "a.jsonl", sums(2))
    with pytest.raises(UserError, match=r"no usable rows in .*b.jsonl"):
        load(tmp_path, write_rows(tmp_path / "b.jsonl", []))
    load(tmp_path, tmp_path / "?.jsonl", progress=(progress := support.Transcriber()))
    assert progress.lines[1:] == [f"warning: {tmp_path / 'b.jsonl'} has no rows"]


def test_overlong_rows_are_left_out_and_counted(tmp_path):
    settings = DataSettings(path=str(write_rows(tmp_path / "a.jsonl", sums(12))))
    arguments = ValidationSettings(enabled=False), lambda example: len(example.prompt) < 5
    data = load_dataset(settings, *arguments, tmp_path / "spool", progress := support.Transcriber())
    assert len(data.training) == 10 and "left out 2 overlong rows" in progress.text


def test_a_reader_and_a_transform_serve_both_splits_of_a_folder(tmp_path):
    (folder := tmp_path / "set").mkdir()
    (folder / "train.txt").write_text("a b")
    (folder / "dev.txt").write_text("c")
    (plugin := folder / "own.py").write_text(
        "def rows(path): return ({'word': word} for word in path.read_text().split())\n"
        "def loud(row): return {'prompt': row['word'].upper()}\n"
    )
    data = load(tmp_path, folder, {}, reader=f"{plugin}:rows", transform=f"{plugin}:loud")
    assert (prompts_in(data.training), prompts_in(data.validation)) == (["A", "B"], ["C"])


def test_held_out_prompts_never_stay_in_training(tmp_path):
    data = load(tmp_path, write_rows(tmp_path / "rows.jsonl", sums(50) * 2), {})
    assert (len(data.training), len(data.validation)) == (90, 5)
    assert not set(prompts_in(data.training)) & set(prompts_in(data.validation))


def test_a_hub_name_is_read_through_the_hubs_own_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache" / "datasets--someone--sums", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for name, count in {"main/train": 4, "main/test": 2, "socratic/train": 9}.items():
        path = repository / "snapshots" / commit / f"{name}-00000-of-00001.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(sums(count)), path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    data = load(tmp_path, "someone/sums", {}, subset="main")
    assert (len(data.training), len(data.validation)) == (4, 2)
    with pytest.raises(UserError, match="choose one of main, socratic"):
        load(tmp_path, "someone/sums")
    with pytest.raises(UserError, match="the Hub did not provide"):
        load(tmp_path, "someone/else")


def test_the_quick_start_trains_on_the_benchmarks_sums_and_validates_on_others():
    import random
    import re

    def pairs(split):
        rows = support.records(support.ROOT / "recipes" / "data" / "sums" / f"{split}.jsonl")
        found = [tuple(map(int, re.findall(r"\d+", row["prompt"][0]["content"]))) for row in rows]
        assert [str(a + b) for a, b in found] == [row["answer"] for row in rows]
        return found

    rng = random.Random(0)
    assert pairs("train") == [(rng.randrange(50), rng.randrange(50)) for _ in range(400)]
    assert not set(map(frozenset, pairs("train"))) & set(map(frozenset, pairs("validation")))


def mixed(tmp_path, validation=None, weight=3, **settings):
    first = write_rows(tmp_path / "first.jsonl", sums(100))
    rows = [{"q": f"q{n}"} for n in range(40)] + [{"q": row["prompt"]} for row in sums(100)]
    second = {"path": str(write_rows(tmp_path / "second.jsonl", rows)), "prompt_column": "q"}
    mixture = [{"path": str(first), "weight": weight}, second]
    return load(tmp_path, "not/read.jsonl", validation, mixture=mixture, **settings)


def test_a_mixture_replaces_the_path_and_follows_its_weights(tmp_path):
    data = pickle.loads(pickle.dumps(mixed(tmp_path).move_to(tmp_path / "moved")))
    examples = data.training.examples(data.order(0).indices(10**12, 40))
    assert sum("first.jsonl" in example.origin for example in examples) == 30


def test_a_mixtures_identity_follows_its_shares_and_rows(tmp_path):
    def identity(weights, count=5):
        files = [write_rows(tmp_path / f"{n}.jsonl", sums(n)) for n in (4, count)]
        mixture = [{"path": str(f), "weight": w} for f, w in zip(files, weights, strict=True)]
        data = load(tmp_path, "unused", mixture=mixture)
        return data.identity, data.order(0).indices(0, 40)

    assert identity((3, 1)) == identity((0.75, 0.25))
    assert identity((3, 1))[0] not in (identity((2, 1))[0], identity((3, 1), count=6)[0])


def test_a_source_inherits_how_to_read_but_not_what():
    entries = [{"path": "a"}, {"path": "b", "prompt_column": "p", "split": "dev"}]
    settings = DataSettings(mixture=entries, prompt_column="q", subset="main", split="test")
    assert [(s.path, s.prompt_column, s.subset, s.split) for s in settings.sources()] == [
        ("a", "q", None, None),
        ("b", "p", None, "dev"),
    ]


def test_named_validation_rows_serve_a_whole_mixture(tmp_path):
    path = write_rows(tmp_path / "checks.jsonl", [{"prompt": "v"}])
    data = mixed(tmp_path, {"data": {"path": str(path)}})
    assert (prompts_in(data.validation), data.sizes) == (["v"], (100, 140))


def test_a_mixture_holds_rows_out_of_all_its_sources(tmp_path):
    data = mixed(tmp_path, {"max_samples": 8})
    assert 6 <= len(data.validation) <= 8
    assert not set(prompts_in(data.training)) & set(prompts_in(data.validation))


def test_a_mixture_takes_each_sources_own_split(tmp_path):
    (folder := tmp_path / "set").mkdir()
    write_rows(folder / "train.jsonl", [{"prompt": "t"}])
    write_rows(folder / "val.jsonl", [{"prompt": f"v{n}"} for n in range(9)])
    mixture = [{"path": str(folder)}, {"path": str(write_rows(tmp_path / "b.jsonl", sums(50)))}]
    data = load(tmp_path, "unused", {"max_samples": 4}, mixture=mixture)
    assert prompts_in(data.validation)[:2] == ["v0", "v1"]
    assert (len(data.training), len(data.validation)) == (49, 4)


def test_keys_exist_only_where_they_have_an_effect():
    assert DataSettings(mixture=[{"path": "a"}]).path is None
    for kind, values, message in [
        (DataSettings, {}, "path"),
        (DataSettings, {"path": None}, "set data.path or data.mixture"),
        (DataSettings, {"mixture": [{"path": "a", "weight": 0}]}, "greater than 0"),
        (ReplyData, {"mixture": [{"path": "a", "chosen_column": "c"}]}, "this algorithm lacks"),
        (PairData, {"path": "a", "supervise": "last_assistant"}, "Extra inputs"),
        (PairData, {"path": "a", "response_column": "r"}, "Extra inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            kind(**values)


def test_holding_out_does_not_depend_on_the_chunks(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "rows.jsonl", sums(90) * 2)
    whole = prompts_in(load(tmp_path, path, {"max_samples": 4}).validation)
    monkeypatch.setattr("cosmos_ray.data.rows.CHUNK_ENTRIES", 7)
    data = load(tmp_path, path, {"max_samples": 4})
    assert (prompts_in(data.validation), len(data.training)) == (whole, 172)


def test_every_key_is_in_the_manual():
    manual = (support.ROOT / "docs" / "data.md").read_text()
    keys = {key for kind in (DataSettings, ReplyData, PairData) for key in kind.model_fields}
    assert [key for key in keys if f"`data.{key}`" not in manual] == []


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "tar"])
def test_nothing_is_kept_for_each_row(tmp_path, monkeypatch, kind):
    """With small buffers, one number kept for each row would show."""
    monkeypatch.setattr("cosmos_ray.data.rows.CHUNK_ENTRIES", 32)
    monkeypatch.setattr("cosmos_ray.storage.text.CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr("cosmos_ray.data.readers.PARQUET_BATCH_BYTES", 500)

    def peak(count):
        memory.write(path := tmp_path / f"rows.{kind}", kind, count)
        tracemalloc.start()
        try:
            load(tmp_path, path, {"max_samples": 4})
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(50)  # imports and caches
    limit = peak(300) + 600 * 8
    assert peak(900) < limit or peak(900) < limit  # one may meet a table of Python's that doubles


@pytest.mark.slow
@pytest.mark.parametrize("kind", memory.KINDS)
def test_ten_times_the_rows_need_hardly_more_memory(tmp_path, kind):
    small, large = (memory.measure(tmp_path, kind, rows)["mib"] for rows in memory.SIZES)
    assert large <= 1.5 * small
