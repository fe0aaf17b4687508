"""One file for each algorithm. A recipe's `algorithm` is a name here, or an import path."""

from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.plugins import load_object
from cosmos_ray.protocols.algorithm import Algorithm

_CLASSES = {name: name.upper() for name in ("sft", "dpo", "grpo", "ppo", "opd", "nft")}
_CLASSES |= {"flow_sft": "FlowSFT", "flow_dpo": "FlowDPO"}
_CLASSES |= {"teacher_forcing": "TeacherForcing", "dcm": "DCM", "dmd": "DMD"}
_CLASSES |= {"policy_sft": "PolicySFT", "joint_ppo": "JointPPO", "episode_grpo": "EpisodeGRPO"}
ALGORITHMS = {name: f"{__name__}.{name}:{kind}" for name, kind in _CLASSES.items()}


def algorithm_class(name: object) -> type[Algorithm]:
    if not isinstance(name, str) or not (name.lower() in ALGORITHMS or {":", "."} & set(name)):
        raise UserError(
            f"algorithm: set it to one of {', '.join(ALGORITHMS)}, or to FILE.py:CLASS, not "
            f"{name!r}.{did_you_mean(str(name), ALGORITHMS)}"
        )
    found = load_object(ALGORITHMS.get(name.lower(), name), "algorithm")
    if not hasattr(found, "recipe_type"):
        raise UserError(f"algorithm: {name} is not an algorithm's class: it has no recipe_type.")
    return found
