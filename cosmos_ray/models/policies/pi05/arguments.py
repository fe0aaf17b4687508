"""The `family_args` of π0.5."""

from typing import Any

from pydantic import PositiveInt

from cosmos_ray.config.base import Section, Text
from cosmos_ray.config.validate import checked, under
from cosmos_ray.errors import UserError


class Arguments(Section):
    tokenizer: Text = "google/paligemma-3b-pt-224"  # for a checkpoint that has none of its own
    discrete_state_input: bool = True  # whether the prompt spells out the state
    max_token_len: PositiveInt = 200
    statistics: Text | None = None  # one of openpi's asset ids, or "none" for a base model
    delta_actions: bool | None = None  # which openpi's files do not tell


def arguments_of(values: Any) -> Arguments:
    arguments = checked(Arguments, values or {}, under("family_args"))
    if arguments.delta_actions:
        raise UserError("family_args.delta_actions: actions relative to the state are unsupported.")
    return arguments
