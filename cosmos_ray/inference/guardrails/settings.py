"""Which guardrails run."""

from typing import Annotated

from pydantic import AfterValidator

from cosmos_ray.config.base import ImportPath, Section, Text, listed
from cosmos_ray.errors import UserError
from cosmos_ray.storage import locate

BLOCKLIST_FLAG, CLASSIFIER_FLAG = "--guardrail-blocklist", "--guardrail-classifier"


def _absolute(name: str) -> str:
    return str(locate(name, BLOCKLIST_FLAG))


class GuardrailSettings(Section):
    enabled: bool | None = None  # None: the checkpoint decides
    blocklist: Annotated[tuple[Annotated[Text, AfterValidator(_absolute)], ...], listed()] = ()
    classifier: ImportPath | None = None
    nvidia: bool = False  # as well as the user's own
    weights: Text | None = None  # NVIDIA's blocklist and face detector: a folder or a Hub name
    text_model: Text | None = None  # Qwen3Guard, likewise
    offload: bool = False

    def is_on(self, checkpoint_default: bool) -> bool:
        asked = ("blocklist", "classifier", "nvidia", "weights", "text_model")
        named = [f"--guardrail-{key.replace('_', '-')}" for key in asked if getattr(self, key)]
        if named and self.enabled is False:
            raise UserError(
                f"--no-guardrails turns off what {' and '.join(named)} would turn on. Drop one "
                "or the other."
            )
        return bool(named) or (checkpoint_default if self.enabled is None else self.enabled)

    @property
    def uses_nvidia(self) -> bool:
        asked = self.nvidia or self.weights or self.text_model
        return bool(asked) or not (self.blocklist or self.classifier)
