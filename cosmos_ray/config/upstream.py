"""From Cosmos-Framework's keys to a recipe's, with a note on whatever is not the same here."""

import math
import os
import re
from collections.abc import Collection
from typing import Any

from cosmos_ray.config.training import OptimizerSettings
from cosmos_ray.config.upstream_experiments import CONTEXT, DEGREES, GUIDANCE, REPLICATE
from cosmos_ray.config.upstream_file import MULTIPLIERS, RENAMED, Values
from cosmos_ray.config.upstream_layout import dcp_folder, is_their_run
from cosmos_ray.config.upstream_names import GENERATOR, TEXT_TOWER, containing, patterns_for
from cosmos_ray.storage import locate

NODE_GPUS = 8  # what its launch scripts start
CLIP_TOKENS = 2048  # about those of 93 frames at 256p, and a caption
_SELECT, _SKIP = "optimizer.keys_to_select", "checkpoint.keys_to_skip_loading"
_LOAD = "checkpoint.load_path"
_LINEAR = re.compile(r"(_proj|_proj_moe_gen|2vae|2llm|2sound)\.weight")


class Translation:
    """`settings` go over the experiment's recipe. The `overridden` keys will replace some."""

    def __init__(self, values: Values, overridden: Collection[str]) -> None:
        self._values, self._overridden = values, overridden
        self._notes = list(values.experiment.notes)
        self.settings: dict[str, Any] = {}
        for key, value in values.experiment.ours.items():
            # Other rows come with their own validation rows.
            replaced = key.endswith("data.path") and {"data.path", "data.mixture"} & {*overridden}
            if not replaced and key not in overridden:
                self.settings[key] = values.resolved(key, value)
        for theirs, (ours, _) in RENAMED.items():
            self._copy(theirs, ours)
        self._folder()
        self._schedule()
        self._batch()
        if values["job.task"] == "vlm":
            self._reasoner()
        else:
            self._generator()
        if idle := values.unread():
            self._notes.append(f"no effect here: {', '.join(idle)}")
        start = f"{values['job.experiment']} runs as {values.experiment.recipe}"
        self.settings["about.notes"] = [start, *(f"  {note}" for note in self._notes)]

    def _copy(self, theirs: str, ours: str) -> None:
        if ours not in self._overridden and (value := self._values[theirs]) is not None:
            self.settings[ours] = value

    def _folder(self) -> None:
        if "job.output_dir" in self._overridden:
            return
        root = os.environ.get("IMAGINAIRE_OUTPUT_ROOT") or "outputs"
        parts = [self._values[f"job.{key}"] for key in ("project", "group", "name")]
        folder = self.settings["job.output_dir"] = "/".join(
            [root.rstrip("/"), *filter(None, parts)]
        )
        if is_their_run(locate(folder, "IMAGINAIRE_OUTPUT_ROOT")):
            raise ValueError(
                f"{folder} holds a run of Cosmos-Framework, which cannot be resumed here. Choose "
                f"another job.name. To start from that run's weights, also add {_LOAD}={folder}"
            )

    def _schedule(self) -> None:
        steps, warmup, start, peak, floor = (
            self._values[f"scheduler.{key}"]
            for key in ("cycle_lengths", "warm_up_steps", "f_start", "f_max", "f_min")
        )
        if None in (steps, warmup, start, peak, floor) or floor > peak:
            raise ValueError("scheduler: no list may be null, nor f_min above f_max.")
        own = {"cycle_steps": steps, "warmup_steps": warmup, "min_lr_ratio": floor / peak}
        own["warmup_start_ratio"] = start / peak if warmup else None
        if "rl.optimizer.lr" not in self._overridden:
            own["lr"] = self._required("optimizer.lr") * peak
        self.settings |= {f"rl.optimizer.{key}": value for key, value in own.items()}
        # With one of these overridden, the trainer judges the result.
        deciding = {"rl.max_steps", *(f"rl.optimizer.{key}" for key in own if key != "lr")}
        last = self.settings.get("rl.max_steps", 0) if deciding.isdisjoint(self._overridden) else 0
        if idle := OptimizerSettings.model_construct(**own).idle_steps(last):
            raise ValueError(
                f"scheduler.cycle_lengths: [{steps}] leaves a learning rate of 0 for the last "
                f"{idle} of trainer.max_iter={last}. Raise it, or scheduler.f_min."
            )

    def _required(self, key: str) -> Any:
        if (value := self._values[key]) is None:
            raise ValueError(f"{key}: cannot be null.")
        return value

    def _batch(self) -> None:
        values, degrees = self._values, {key: int(self._required(key)) for key in DEGREES}
        gpus = fixed = math.prod(degree for degree in degrees.values() if degree > 0)
        if automatic := [key for key, degree in degrees.items() if degree < 0]:
            gpus = math.ceil(NODE_GPUS / fixed) * fixed
            self._notes.append(
                f"{automatic[0]}: -1 is taken to fill {gpus} GPUs. trainer.workers=N sets "
                "another number, with the same batch"
            )
        for key, name in ((REPLICATE, "replicate"), (CONTEXT, "cp")):
            if degrees[key] > 1 and "trainer.workers" in self._overridden:
                self._notes.append(f"{key}: beside trainer.workers, set trainer.parallel.{name}")
            elif degrees[key] > 1:
                self.settings[f"trainer.parallel.{name}"] = degrees[key]
        if degrees[GUIDANCE] > 1:
            self._notes.append(f"{GUIDANCE}: training has no guidance; these ranks shard the model")
        sharing = abs(degrees[CONTEXT] * degrees[GUIDANCE])  # ranks that read the same samples
        limits = [values["dataloader_train.max_sequence_length"]]
        if values["job.task"] == "vfm":
            limits.append(values["model.max_num_tokens_after_packing"])
        tokens = min((int(limit) for limit in limits if limit and int(limit) > 0), default=0)
        if tokens:
            self.settings["trainer.micro_batch_tokens"] = max(tokens // abs(degrees[CONTEXT]), 1)
        passes = gpus // sharing * self._required("trainer.grad_accum_iter")
        if not (rows := values["dataloader_train.max_samples_per_batch"]):
            if not tokens:
                raise ValueError("dataloader_train: set max_samples_per_batch or a token limit.")
            rows = max(tokens // CLIP_TOKENS, 1)
            self._notes.append(
                f"dataloader_train.max_sequence_length: a step is counted in rows here. {passes} "
                f"packs of {tokens} tokens are taken as {passes * rows} clips of {CLIP_TOKENS}; "
                "rl.batch_per_replica sets another number"
            )
        self.settings |= {"trainer.workers": gpus, "rl.batch_per_replica": passes * rows}
        mode = values[key := "model.activation_checkpointing.mode"]
        self.settings["trainer.activation_checkpointing"] = mode != "none"
        if mode == "selective":
            self._notes.append(f"{key}: whole blocks are recomputed, as with full")

    def _reasoner(self) -> None:
        """Its parameters have Transformers' names on both sides."""
        values, weights = self._values, "model.backbone.safetensors_path"
        if "model.path" not in self._overridden:
            self.settings["model.path"] = (
                values[_LOAD]
                or (None if weights in values.overridden else os.getenv("VLM_SAFETENSORS_PATH"))
                or values[weights]
                or values["model.backbone.model_name"]
            )
        self._copy("dataloader_train.max_sequence_length", "data.max_length")
        self._copy(_SELECT, "rl.optimizer.train_keys")
        self._copy(MULTIPLIERS, "rl.optimizer.lr_multipliers")
        if len(values[MULTIPLIERS]) > 1:
            self._notes.append(f"{MULTIPLIERS}: the longest match wins here, not the first")

    def _generator(self) -> None:
        values = self._values
        self._copy(_LOAD, "model.path")
        if "model.path" in self.settings:
            if dcp_folder(self.settings["model.path"], _LOAD):
                self.settings["model.use_ema_weights"] = False  # it trains on from net.*
        elif "model.path" not in self._overridden:
            self._notes.append(f"{_LOAD}: not set, so the run starts from the published model")
        self._copy("dataloader_train.max_caption_tokens", "data.max_caption_tokens")
        self.settings["rl.ema"] = {"enabled": bool(values["model.ema.enabled"])}
        for key in ("rate", "iteration_shift") if values["model.ema.enabled"] else ():
            self._copy(f"model.ema.{key}", f"rl.ema.{key}")
        if values[key := "model.joint_attn_implementation"] not in (None, "two_way"):
            self._notes.append(f"{key}: attention here is always two_way")
        trained = self._adapter() if values["model.lora_enabled"] else self._selection()
        if not trained:
            raise ValueError(f"{_SELECT}: selects nothing of the generator.")
        self._rates(trained)
        self._skipped(trained)

    def _selection(self) -> list[str]:
        keys = self._values[_SELECT] or [""]
        self._note_unmatched(_SELECT, keys, GENERATOR + TEXT_TOWER, "parameter")
        if frozen := containing(keys, TEXT_TOWER):
            self._notes.append(f"{_SELECT}: the text tower never trains here, as {frozen[0]} would")
        trained = containing(keys, GENERATOR)
        patterns = patterns_for(trained, GENERATOR, keys) if trained != GENERATOR else []
        self.settings |= {"rl.optimizer.train_keys": patterns, "rl.adapters": {}}
        return trained

    def _adapter(self) -> list[str]:
        """There, too, nothing trains beside an adapter. Its targets are layers' whole names."""
        key, keys = "model.lora_target_modules", self._values[_SELECT] or [""]
        names = [name.strip() for each in self._required(key) for name in each.split(",")]
        linear = {name.removesuffix(".weight") for name in GENERATOR if _LINEAR.search(name)}
        layers = [layer for layer in sorted(linear) if layer.rpartition(".")[2] in names]
        if idle := {*names} - {"", *(layer.rpartition(".")[2] for layer in layers)}:
            self._notes.append(f"{key}: no layer of the generator is {', '.join(sorted(idle))}")
        trained = containing(keys, [f"{x}.lora_{part}.weight" for x in layers for part in "AB"])
        self._note_unmatched(_SELECT, keys, trained, "weight of the adapter")
        adapted = dict.fromkeys(name.partition(".lora_")[0] for name in trained)
        self.settings["rl.optimizer.train_keys"] = []
        self.settings["rl.adapters"] = {
            "rank": self._values["model.lora_rank"],
            "alpha": self._values["model.lora_alpha"],
            "targets": patterns_for(adapted, linear, ()),
        }
        return trained

    def _rates(self, trained: list[str]) -> None:
        """There the first match wins, so each rate gets patterns that match no other's."""
        rates, left, own = self._values[MULTIPLIERS], trained, dict[str, float]()
        if MULTIPLIERS in self._values.given:
            self._note_unmatched(MULTIPLIERS, rates, trained, "trained parameter")
        for pattern, rate in rates.items():
            own |= dict.fromkeys(
                patterns_for(containing([pattern], left), trained, [pattern]), rate
            )
            left = [name for name in left if pattern not in name]
        self.settings["rl.optimizer.lr_multipliers"] = own

    def _skipped(self, trained: list[str]) -> None:
        keys = self._values[_SKIP] or ()
        fresh = [
            name[4:] for name in containing(keys, [f"net.{n}" for n in GENERATOR + TEXT_TOWER])
        ]
        reinit = [name for name in trained if name in fresh]
        self.settings["model.reinit"] = patterns_for(reinit, GENERATOR, ())
        if frozen := [name for name in fresh if name not in reinit]:
            self._notes.append(f"{_SKIP}: what does not train is loaded, such as {frozen[0]}")
        if self._values["model.ema.enabled"] and not containing(keys, ["net_ema."]):
            self._notes.append(f"{_SKIP}: the EMA starts from the weights, as with net_ema. listed")
        if containing(keys, [".lora_A.weight"]):
            self._notes.append(f"{_SKIP}: an adapter in the checkpoint is folded in, not dropped")
        known = [f"{net}.{n}" for net in ("net", "net_ema") for n in GENERATOR + TEXT_TOWER]
        self._note_unmatched(_SKIP, keys, [*known, ".lora_A.weight"], "parameter")

    def _note_unmatched(self, key: str, patterns: Any, names: list[str], kind: str) -> None:
        if idle := [pattern for pattern in patterns if not containing([pattern], names)]:
            self._notes.append(f"{key}: no {kind} matches {', '.join(idle)}")
