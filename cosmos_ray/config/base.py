"""What all sections of a recipe are made of."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from cosmos_ray.plugins import anchor

Device = Literal["cpu", "cuda"]

Precision = Literal["float32", "bfloat16"]
Quantization = Literal["none", "fp8"]

Fraction = Annotated[float, Field(ge=0, le=1)]

Text = Annotated[str, Field(min_length=1)]
ImportPath = Annotated[Text, AfterValidator(anchor)]  # valid from any working directory


def listed(key: str = "") -> BeforeValidator:
    """One item may stand for a list of one and, given `key`, a name for `{key: name}`."""

    def as_list(value: Any) -> list[Any]:
        items = [] if value is None else value if isinstance(value, list | tuple) else [value]
        return [{key: item} if key and isinstance(item, str) else item for item in items]

    return BeforeValidator(as_list)


def one_of(*choices: str, **aliases: str) -> BeforeValidator:
    """In any letter case, and with the separators and endings that people write."""

    def plain(value: Any) -> str:
        text = re.sub(r"(?<=\d)\s*[:,x/]\s*(?=\d)", ",", str(value).strip().lower())
        return re.sub(r"[-\s]+", "_", re.sub(r"(?<=\d)(p|\.0)$", "", text))

    def choose(value: Any) -> str:
        if (choice := aliases.get(plain(value), plain(value))) not in choices:
            raise ValueError(f"{value!r:.80} is not one of {' | '.join(choices)}")
        return choice

    return BeforeValidator(choose)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _yes_is_no_number(cls, given: Any, validated: ValidatorFunctionWrapHandler) -> Any:
        if type(value := validated(given)) in (int, float) and isinstance(given, bool):
            raise ValueError("it takes a number, and not yes or no")
        return value

    def is_default(self, key: str) -> bool:
        return getattr(self, key) == type(self).model_fields[key].get_default()


class GroupSettings(Section):
    """What every group of actors has. Small CPU shares let all roles fit on a laptop."""

    workers: PositiveInt = 1
    cpus: Annotated[float, Field(ge=0.01)] = 0.2
