"""The keys of Cosmos-Framework's TOML files. A value is resolved and checked when it is used."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from cosmos_ray.config.base import Precision, Text, listed, one_of
from cosmos_ray.config.training import Beta, Patterns
from cosmos_ray.config.upstream_experiments import DEGREES, EXPERIMENTS, Experiment
from cosmos_ray.config.validate import explain_value
from cosmos_ray.errors import did_you_mean

UNSET = "???"
MULTIPLIERS = "optimizer.lr_multipliers"


def _only(cycles: list[Any]) -> Any:
    if len(cycles) != 1:
        raise ValueError(f"a schedule here has one cycle, not {len(cycles)}")
    return cycles[0]


def _one_cycle(kind: Any) -> Any:
    return Annotated[list[kind], listed(), AfterValidator(_only)]


_Auto = PositiveInt | Literal[-1, "-1"]

# Those that become one key of a recipe, as they are.
RENAMED: dict[str, tuple[str, Any]] = {
    "job.name": ("job.name", Text),
    "job.project": ("job.project", Text),
    "job.wandb_mode": ("job.wandb_mode", Annotated[str, one_of("disabled", "offline", "online")]),
    "model.precision": ("trainer.param_dtype", Precision),
    "model.compile.enabled": ("trainer.compile", bool),
    "optimizer.betas": ("rl.optimizer.betas", tuple[Beta, Beta]),
    "optimizer.eps": ("rl.optimizer.eps", PositiveFloat),
    "optimizer.weight_decay": ("rl.optimizer.weight_decay", NonNegativeFloat),
    "trainer.max_iter": ("rl.max_steps", PositiveInt),
    "trainer.callbacks.grad_clip.clip_norm": ("rl.optimizer.grad_clip_norm", NonNegativeFloat),
    "checkpoint.save_iter": ("rl.save_every", NonNegativeInt),
    "dataloader_train.seed": ("rl.seed", int),
}
KINDS: dict[str, Any] = {key: kind for key, (_, kind) in RENAMED.items()} | {
    **dict.fromkeys(("job.task", "job.experiment", "job.group", "checkpoint.load_path"), Text),
    **dict.fromkeys(("model.backbone.model_name", "model.backbone.safetensors_path"), Text),
    **dict.fromkeys((*DEGREES, "model.max_num_tokens_after_packing"), _Auto),
    "model.activation_checkpointing.mode": Annotated[str, one_of("full", "selective", "none")],
    "model.joint_attn_implementation": Text,
    "model.ema.enabled": bool,
    "model.ema.rate": PositiveFloat,
    "model.ema.iteration_shift": NonNegativeInt,
    "model.lora_enabled": bool,
    "model.lora_rank": PositiveInt,
    "model.lora_alpha": PositiveFloat,
    "model.lora_target_modules": Patterns,
    "optimizer.lr": NonNegativeFloat,
    "optimizer.keys_to_select": Patterns,
    MULTIPLIERS: dict[Text, PositiveFloat],
    "scheduler.cycle_lengths": _one_cycle(PositiveInt),
    "scheduler.warm_up_steps": _one_cycle(NonNegativeInt),
    "scheduler.f_start": _one_cycle(NonNegativeFloat),
    "scheduler.f_max": _one_cycle(PositiveFloat),
    "scheduler.f_min": _one_cycle(Annotated[float, Field(ge=0)]),
    "trainer.grad_accum_iter": PositiveInt,
    "checkpoint.keys_to_skip_loading": Patterns,
    **{f"dataloader_train.max_{x}": PositiveInt for x in ("samples_per_batch", "sequence_length")},
    "dataloader_train.max_caption_tokens": PositiveInt,
}
# Those that nothing reads.
IDLE = (
    *("job.upload_reproducible_setup", "model.attn_implementation", "model.tokenizer.vae_path"),
    *("model.compile.compile_dynamic", "optimizer.fused", "scheduler.verbosity_interval"),
    *(
        f"model.activation_checkpointing.{key}"
        for key in ("save_ops_regex", "preserve_rng_state", "determinism_check")
    ),
    *("trainer.distributed_parallelism", "trainer.logging_iter"),
    *(
        f"trainer.callbacks.compile_tokenizer.{key}"
        for key in ("enabled", "compile_after_iterations", "warmup_resolutions")
    ),
    *("trainer.callbacks.grad_clip.force_finite", "custom"),
)
KEYS = (*KINDS, *IDLE)
_SECRET_VARIABLE = re.compile(
    r"(?<!\\)\$\{\s*oc\.env:\W*(\w*(?i:KEY|KEY_ID|TOKEN|SECRET|PASSWORD))\b"
)


def refuse_secrets(text: str) -> None:
    if secret := _SECRET_VARIABLE.search(text):
        raise ValueError(
            f"${{oc.env:{secret[1]}}} would be saved with the run. Read that variable in the "
            "code that needs it, or rename it if it is no secret."
        )


def upstream_key(key: str) -> str | None:
    """Of an override, which may go by its place in Cosmos-Framework's own tree."""
    key = re.sub(r"^model\.config\.(policy\.)?", "model.", key)
    return key if key in KEYS or key.startswith((f"{MULTIPLIERS}.", "custom.")) else None


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


class Values:
    """A file's and its overrides', over its experiment's. Remembers which were asked for."""

    def __init__(self, tree: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        self.given: dict[str, Any] = {}
        for key, value in (*_leaves(tree), *_leaves(overrides)):
            if upstream_key(key) != key:
                raise ValueError(f"{key}: no such key.{did_you_mean(key, KEYS)}")
            if key.startswith(f"{MULTIPLIERS}."):
                rates = self.given.setdefault(MULTIPLIERS, {})
                rates[key.removeprefix(f"{MULTIPLIERS}.")] = value
            elif key == MULTIPLIERS:
                raise ValueError(f"{key}: is a table, such as {{vae2llm = 2.0}}.")
            elif value in (UNSET, ""):
                self.given.pop(key, None)  # an override takes back what the file has
            elif key.startswith("custom"):  # TOML has dates, which OmegaConf cannot hold
                self.given[key] = json.loads(json.dumps(value, default=str))
            else:
                self.given[key] = value
        self.overridden = set(overrides)
        self._asked: set[str] = set()
        self._adopt({})
        self.experiment = self._experiment()
        theirs = self.experiment.theirs
        self._adopt(theirs | {"job.name": self["job.experiment"]})
        if self["job.task"] != (task := theirs["job.task"]):
            raise ValueError(f'job.task: {self["job.experiment"]} has the task "{task}".')

    def __getitem__(self, key: str) -> Any:
        """None if it is not set."""
        self._asked.add(key)
        if (value := self.resolved(key, self._all.get(key))) is None:
            return None
        config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
        try:
            return TypeAdapter(KINDS[key], config=config).validate_python(value)
        except ValidationError as error:
            raise ValueError(explain_value(key, error.errors()[0])) from None

    def resolved(self, key: str, value: Any) -> Any:
        if "${" not in repr(value):
            return value
        setup_globals()  # Hydra's ${now:...}
        tree = OmegaConf.create()
        try:
            # A reference may lead to any other key, but not to one that holds a secret.
            for name, other in self._all.items():
                if not _SECRET_VARIABLE.search(repr(other)):
                    OmegaConf.update(tree, name, other)
            refuse_secrets(repr(value))
            tree.asked = [value]
            return OmegaConf.to_container(tree.asked, resolve=True)[0]  # type: ignore[index]
        except OmegaConfBaseException as error:
            if unset := re.search(r"Environment variable '(\w+)' not found", str(error)):
                raise ValueError(f"set the variable {unset[1]}, or add {key}=...") from None
            raise ValueError(f"{key}: {str(error).splitlines()[0]}") from None

    def unread(self) -> list[str]:
        keys = (re.sub(r"^custom\..*", "custom", key) for key in self.given)
        return [key for key in dict.fromkeys(keys) if key not in self._asked]

    def _adopt(self, defaults: dict[str, Any]) -> None:
        self._all = defaults | self.given
        if MULTIPLIERS in defaults:  # Hydra merges tables
            self._all[MULTIPLIERS] = defaults[MULTIPLIERS] | self.given.get(MULTIPLIERS, {})

    def _experiment(self) -> Experiment:
        if (name := self["job.experiment"]) not in EXPERIMENTS:
            problem = f"{name} is unknown" if name else "required"
            raise ValueError(
                f"job.experiment: {problem}.{did_you_mean(name or '', EXPERIMENTS)} The known "
                f"are {', '.join(EXPERIMENTS)}."
            )
        return EXPERIMENTS[name]
