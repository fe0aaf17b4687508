"""Tell a policy's own checkpoint from a Cosmos3 pipeline or a language model. Needs no torch."""

from contextlib import suppress

from cosmos_ray.config.conventions import POLICY_FILE
from cosmos_ray.config.policy import PolicySettings
from cosmos_ray.config.sections import ModelSource
from cosmos_ray.errors import UserError
from cosmos_ray.models import adapter_files
from cosmos_ray.models.policies import published_family
from cosmos_ray.models.source import model_files

_GENERATOR = "transformer/config.json"


def is_pipeline(source: ModelSource, key: str) -> bool:
    with suppress(UserError):  # the Hub has no config for it, which a policy can do without
        plain = ModelSource(path=source.path, revision=source.revision)
        return (model_files(plain, [_GENERATOR], key) / _GENERATOR).is_file()
    return False


def as_policy(source: ModelSource, key: str) -> ModelSource:
    """`source`, marked as a policy's checkpoint if it is one."""
    policy = PolicySettings(path=source.path, revision=source.revision)
    try:
        folder = model_files(
            source, ["config.json", _GENERATOR, adapter_files.CONFIG, POLICY_FILE], key
        )
    except UserError:
        folder = None
    if folder and any((folder / name).is_file() for name in (_GENERATOR, adapter_files.CONFIG)):
        return source
    if not (folder and (folder / "config.json").is_file()):
        folder = model_files(policy, [], key)
    return policy if (folder / POLICY_FILE).is_file() or published_family(folder) else source
