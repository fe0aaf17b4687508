"""One file for each algorithm. A recipe's `algorithm` is a name here, or an import path."""

from cosmos_ray.errors import UserError, did_you_mean
from cosmos_ray.plugins import load_object
from cosmos_ray.protocols.algorithm import Algorithm

ALGORITHMS = {
    name: f"cosmos_ray.algorithms.{name}:{name.upper()}"
    for name in ("sft", "dpo", "grpo", "ppo", "opd", "nft")
} | {
    f"flow_{name}": f"cosmos_ray.algorithms.flow_{name}:Flow{name.upper()}"
    for name in ("sft", "dpo")
}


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
