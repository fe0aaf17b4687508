import re
import shlex

import jsonschema
import pytest
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.deployment import files

PATH = files.CONFIGS / "launcher.yaml"


def start_options(role):
    (command,) = files.read(PATH)[f"{role}_start_ray_commands"]
    words = shlex.split(command)
    assert words[:2] == ["ray", "start"]
    return files.start_options(words[2:])


def test_ray_accepts_the_file_and_refuses_a_misspelt_key():
    config = files.read(PATH)
    assert config["provider"]["type"] == "local"  # preparing it calls no cloud
    validate_config(prepare_config(config))
    with pytest.raises(jsonschema.ValidationError, match="auth_mod"):
        validate_config(prepare_config(config | {"auth_mod": "token"}))


def test_ray_wants_a_token_and_the_dashboard_is_on_loopback():
    assert files.read(PATH)["auth_mode"] == "token"
    assert start_options("head")["dashboard_host"] == "127.0.0.1"
    assert not re.search(r"_TOKEN|_KEY|SECRET|PASSWORD", PATH.read_text())


def test_its_job_fits_its_machines(monkeypatch):
    workers = len(files.read(PATH)["provider"]["worker_ips"])
    gpus = start_options("head")["num_gpus"] + workers * start_options("worker")["num_gpus"]
    entry_point = files.submitted(re.sub(r"(?m)^#", "", PATH.read_text()))
    assert 0 < files.gpus_needed(entry_point, monkeypatch) <= gpus
