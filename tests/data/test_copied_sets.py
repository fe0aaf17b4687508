"""Data sets that were linked together, copied from a Mac, or packed by hand."""

import json
import tarfile
import unicodedata

import pytest

from cosmos_ray.config.clips import ClipData
from cosmos_ray.config.data import DataSettings
from cosmos_ray.data.examples import read_checked
from cosmos_ray.data.files import training_files
from cosmos_ray.errors import UserError
from cosmos_ray.inference.inputs import located


def read(path, kind=DataSettings):
    settings = kind(path=str(path))
    return [r.example for file in training_files(settings) for r in read_checked(file, settings)]


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def test_a_linked_folder_is_read_once(tmp_path):
    write(tmp_path / "set/own/a.csv", "prompt\na")
    write(tmp_path / "disk/b.csv", "prompt\nb")
    links = {"set/x": "disk", "set/y": "disk", "set/z": "set/own", "set/up": ".", "disk/z": "set"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert [each.prompt for each in read(tmp_path / "set")] == ["a", "b"]


def test_a_link_to_the_parent_of_a_linked_folder_adds_the_rest_of_it(tmp_path):
    write(tmp_path / "disk/cats/a.csv", "prompt\ncat")
    write(tmp_path / "disk/dogs/a.csv", "prompt\ndog")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a").symlink_to(tmp_path / "disk/cats")
    (tmp_path / "set/b").symlink_to(tmp_path / "disk")
    assert [each.prompt for each in read(tmp_path / "set")] == ["cat", "dog"]


def test_brackets_in_a_folders_name_are_no_pattern(tmp_path):
    write(tmp_path / "set [2]/a.csv", "prompt\na")
    assert [each.prompt for each in read(tmp_path / "set [2]/*.csv")] == ["a"]


@pytest.mark.parametrize(("stored", "written"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_a_name_is_found_however_its_accents_are_stored(tmp_path, stored, written):
    file, name = (unicodedata.normalize(form, "café.png") for form in (stored, written))
    write(tmp_path / file, "x")
    write(tmp_path / "rows.csv", f"image,caption\n{name},A cup.")
    [row] = read(tmp_path / "rows.csv", ClipData)
    assert row.clips[0]["path"] == located(name, tmp_path, "here") == str(tmp_path / file)


def test_a_cell_may_list_captions(tmp_path):
    write(tmp_path / "a.png", "x")
    write(tmp_path / "rows.csv", "image,captions\na.png,\"['One.', 'Two.']\"")
    [row] = read(tmp_path / "rows.csv", ClipData)
    assert [window["caption"] for window in row.clips[0]["windows"]] == ["One.", "Two."]


def test_dots_in_a_shards_names_do_not_merge_its_rows(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("v1.0_a.json", "v1.0_b.json"):
            write(tmp_path / name, json.dumps({"prompt": name}))
            tar.add(tmp_path / name, name)
    with pytest.raises(UserError, match="sample v1: several rows have its name"):
        read(tmp_path / "a.tar")
