import posixpath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosmos_ray.controller.plan import load_recipe
from cosmos_ray.errors import UserError
from cosmos_ray.plugins import load_object
from cosmos_ray.storage import locate

UNPACKED = "session_1/runtime_resources/working_dir_files/_ray_pkg_1"


@given(st.lists(st.sampled_from(["a", "b c", "é*[", "12:00@a", "", ".", ".."]), max_size=6))
def test_a_url_is_normalized_as_a_path_is_and_keeps_to_its_bucket(parts):
    expected = "s3://bucket" + posixpath.normpath(posixpath.join("/", *parts)).rstrip("/")
    joined = locate("S3://bucket/")
    for part in parts:
        joined /= part
    assert str(locate("/".join(["s3://bucket", *parts]))) == str(joined) == expected


def test_a_jobs_files_are_found_in_this_nodes_copy_and_its_output_may_not_be(tmp_path, monkeypatch):
    (here := tmp_path / UNPACKED).mkdir(parents=True)
    (here / "mine.py").write_text("value = 7")
    monkeypatch.chdir(here)
    assert load_object(f"/elsewhere/{UNPACKED}/mine.py:value", "key") == 7
    assert locate(f"/elsewhere/{UNPACKED}/model") == here / "model"
    with pytest.raises(UserError, match=r"temporary copy.*Set job.output_dir to an s3:// URL"):
        load_recipe("grpo/quickstart")
