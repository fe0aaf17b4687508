import functools
import os

import pytest
import torch
from hypothesis import settings

import cosmos_ray  # noqa: F401  # sets the libraries' switches before they are imported
from cosmos_ray.processes import environment
from cosmos_ray.storage import locate
from cosmos_ray.storage.s3_client import PATIENCE
from tests import support
from tests.s3_server import BUCKET, S3Server, make_bucket

if "PYTEST_XDIST_WORKER" in os.environ:  # each has one core
    torch.set_num_threads(1)
os.environ.pop("RAY_ADDRESS", None)
os.environ.update(WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_PROGRESS_BARS="1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return support.write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """Gives the folder of a tiny vision-language model of any `model_type`."""
    from tests.vision import write_vlm

    return functools.cache(lambda kind: write_vlm(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def cosmos3(tmp_path_factory, vlm):
    """Gives the folder of a tiny checkpoint: "nano" or "edge", with reasoners, "distilled",
    or "causal", which is distilled too."""
    from tests.cosmos3 import write_checkpoint

    @functools.cache
    def checkpoint(variant):
        kind = {"nano": "cosmos3_omni", "edge": "cosmos3_edge"}.get(variant)
        return write_checkpoint(tmp_path_factory.mktemp(variant), variant, kind and vlm(kind))

    return checkpoint


@pytest.fixture(scope="session")
def pusher(tmp_path_factory):
    """The run of a small policy that pushes the puck home now and then."""
    from tests.policies import clone

    return clone(tmp_path_factory.mktemp("pusher"), "rl.max_steps=150", "rl.optimizer.lr=0.006")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def recipe(tmp_path, tiny_model):
    return support.write_recipe(tmp_path, tiny_model)


@pytest.fixture(scope="session")
def cluster():
    """One embedded Ray for all the tests that need only a cluster."""
    from cosmos_ray.cluster.session import ray_session
    from cosmos_ray.config.sections import ClusterSettings

    with ray_session(ClusterSettings(), support.Transcriber()):
        yield


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A real S3 server with one bucket, and the variables that lead to it."""
    folder = tmp_path_factory.mktemp("s3")
    with S3Server(folder).start() as server:
        variables = server.variables | {"COSMOS_RAY_CACHE": str(folder / "cache")}
        with environment(variables | {PATIENCE: "60"}):
            make_bucket()
            (locate(BUCKET) / "first").write_text("which waits for the volumes")
        with environment(variables):
            yield server
