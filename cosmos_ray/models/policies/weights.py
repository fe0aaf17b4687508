"""A policy's stored tensors. Each must have its place in the model, and each place its tensor."""

from functools import cached_property

from safetensors import safe_open
from torch import Tensor

from cosmos_ray.errors import UserError
from cosmos_ray.models.patterns import matches
from cosmos_ray.models.policies.base import FlowPolicy
from cosmos_ray.models.source import index_weights
from cosmos_ray.progress import first_and_more

VALUE_HEAD = "value_head."  # new in each run, whatever another trainer left in the checkpoint


class PolicyWeights:
    def __init__(self, family: FlowPolicy) -> None:
        self._family, self._folder = family, family.folder
        self._shapes = {name: list(t.shape) for name, t in family.library.state_dict().items()}
        self._aliases: dict[int, list[str]] = {}
        for name, parameter in family.library.named_parameters(remove_duplicate=False):
            self._aliases.setdefault(id(parameter), []).append(name)

    @cached_property
    def file_of(self) -> dict[str, str]:
        return index_weights(self._folder)

    @property
    def own_keys(self) -> dict[str, list[str]]:
        """As `keys`, for a checkpoint that is yet to be written."""
        return {name: [name] for name in self._shapes} | {n[0]: n for n in self._aliases.values()}

    @cached_property
    def keys(self) -> dict[str, list[str]]:
        """By the model's names, those that the checkpoint has. A tied weight has its first."""
        found = {
            n: k for n, k in self._family.stored_keys(self.file_of).items() if n in self._shapes
        }
        tied = set()
        for first, *others in self._aliases.values():
            tied.update(others)
            found[first] = [key for name in (first, *others) for key in found.pop(name, ())]
        whose, family = f"The weights in {self._folder}", self._family.rules.family
        if lacking := [name for name in self._shapes if name not in tied and not found.get(name)]:
            raise UserError(f"{whose} lack {first_and_more(lacking)}, which {family} needs.")
        spare = (f"^{VALUE_HEAD}", *self._family.spare_keys)
        unplaced = self.file_of.keys() - {key for keys in found.values() for key in keys}
        if unknown := sorted(key for key in unplaced if not matches(spare, key)):
            raise UserError(f"{whose} have {first_and_more(unknown)}, unknown to {family}.")
        return found

    def read(self, name: str, rows: slice) -> Tensor:
        key = self.keys[name][0]
        with safe_open(self._folder / self.file_of[key], "pt") as file:
            stored = file.get_slice(key)
            if (shape := stored.get_shape()) != self._shapes[name]:
                raise UserError(
                    f"{key} has the shape {shape} in {self._folder}, but its config and "
                    f"conventions imply {self._shapes[name]}."
                )
            tensor = stored[rows] if shape else file.get_tensor(key)
        if not tensor.isfinite().all():
            raise UserError(f"{self._folder}: {key} holds NaN or infinity.")
        return tensor
