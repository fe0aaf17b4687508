"""From the command's settings and files to checked jobs. Needs neither Ray nor torch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cosmos_ray.config.sections import ModelSource
from cosmos_ray.engines.splitting import why_not_split
from cosmos_ray.errors import UserError
from cosmos_ray.inference.batch.records import MADE
from cosmos_ray.inference.jobs import Job, Setup
from cosmos_ray.inference.layout import generator_layout, reasoner_layout
from cosmos_ray.inference.policies.conventions import trained_conventions
from cosmos_ray.inference.samples.checks import beyond_diffusers
from cosmos_ray.inference.samples.files import Entry, entries_in
from cosmos_ray.inference.samples.layers import Layer, layer_of, named_file
from cosmos_ray.inference.samples.resolve import Resolver
from cosmos_ray.inference.samples.schema import Sample
from cosmos_ray.inference.samples.stored import checked_defaults
from cosmos_ray.inference.settings import GenerateSettings
from cosmos_ray.models.cosmos3.card import KEY, Card, guess_card, read_card, regime_in, source_of
from cosmos_ray.models.cosmos3.embodiments import EMBODIMENTS_FILE, PUBLISHED, declared
from cosmos_ray.models.cosmos3.lora import adapter_file, adapter_of_run, is_for_reasoner
from cosmos_ray.models.policies.source import as_policy
from cosmos_ray.models.source import is_local, model_files, read_json
from cosmos_ray.progress import Progress, first_and_more
from cosmos_ray.storage import Place, locate
from cosmos_ray.storage.workdir import refuse_as_output

MAX_SAMPLES, _ERRORS_SHOWN = 1_000_000, 10


@dataclass
class Plan:
    setup: Setup
    output: Place
    jobs: list[Job] = field(default_factory=list)
    invalid: list[tuple[Entry, str]] = field(default_factory=list)


def make_plan(
    settings: GenerateSettings,
    entries: Sequence[Entry],
    flags: Layer,
    progress: Progress,
    dry: bool = False,
) -> Plan:
    """`flags` are fields for every sample. A `dry` plan fetches nothing."""
    output = locate(settings.output_dir, "--output-dir")
    refuse_as_output(output, "--output-dir")
    plan = Plan(setup_for(settings, dry), output)
    reasoner_layout(settings, settings.cluster.device)  # which checks it
    resolve = Resolver(
        plan.setup.card,
        plan.setup.embodiments,
        output,
        layer_of(flags, locate(".")),
        settings.sampler,
    )
    origins: dict[str, str] = {}
    warned = defaultdict(list)
    for entry in entries:
        try:
            samples, warnings = resolve(entry)
            require_runnable(samples[0], plan.setup, dry)
        except UserError as error:
            plan.invalid.append((entry, f"{entry.origin}: {error}"))
            continue
        for warning in warnings:
            warned[warning].append(entry.origin)
        jobs = [Job(s, s.output_dir.removeprefix(str(output)).lstrip("/")) for s in samples]
        for label in {samples[0].name, *(job.label for job in jobs)}:
            if label.casefold() in origins:  # some file systems ignore the case
                first = origins[label.casefold()]
                raise UserError(f"{first} and {entry.origin} are both named {label}. Rename one.")
            origins[label.casefold()] = entry.origin
        plan.jobs += jobs
        if len(plan.jobs) > MAX_SAMPLES:
            raise UserError(f"There are over {MAX_SAMPLES} samples. Split them between runs.")
    if plan.invalid and not settings.skip_invalid_samples:
        more = len(plan.invalid) - _ERRORS_SHOWN
        lines = [message for _, message in plan.invalid[:_ERRORS_SHOWN]]
        raise UserError("\n".join(lines + [f"And {more} more."] * (more > 0)))
    for warning, where in warned.items():
        progress.say(f"warning: {first_and_more(where)}: {warning}")
    _check_adapter(plan, progress)
    _refuse_own_outputs(plan.jobs)
    return plan


def setup_for(settings: GenerateSettings, dry: bool = False) -> Setup:
    source = ModelSource(path=settings.checkpoint_path)
    if not (dry and "://" in source.path):
        source = source_of(source.path, settings.revision)
    guessing = dry and not is_local(source)
    card = guess_card(source) if guessing else read_card(as_policy(source, KEY))
    if card.source.is_policy and settings.adapter_path:
        raise UserError(f"--adapter-path: {source.path} is a policy, which takes no adapter.")
    if (path := settings.adapter_path) and not (dry and "://" in path):
        settings = settings.model_copy(update={"adapter_path": (path := adapter_of_run(path))})
    if not (card.guessed or (dry and "://" in str(path))):
        card = _as_trained(card, path)
    embodiments = PUBLISHED | card.embodiments
    if settings.embodiments:
        for entry in entries_in(named_file(settings.embodiments, "--embodiments")):
            embodiments |= declared(entry.values, entry.origin)
    if card.sigmas and settings.sampler != "unipc":
        raise UserError(f"--sampler: {source.path} is distilled, and has steps of its own.")
    if settings.backend == "diffusers" and card.has_pixel_codec:
        raise UserError(
            f"--backend diffusers: {source.path} has the pixel codec in place of a VAE, which "
            "Diffusers cannot load. Use --backend fast."
        )
    if settings.backend == "diffusers" and card.regime:
        raise UserError(
            f"--backend diffusers: {source.path} has chunks or steps of its own, which Diffusers "
            "does not know. Use --backend fast."
        )
    _check_sizes(settings, card)
    setup = Setup(settings, card, embodiments, settings.guardrails.is_on(card.guardrails))
    if path is None or (dry and "://" in path):
        return setup
    return replace(
        setup, adapted="reasoner" if is_for_reasoner(adapter_file(path)) else "generator"
    )


def _check_sizes(settings: GenerateSettings, card: Card) -> None:
    if card.transformer:
        generator_layout(settings, card)
    elif settings.spread_by:
        raise UserError(
            f"{settings.spread_by[0]} divides a generator, and {card.source.path} has none. For a "
            "language model, use --tensor-parallel-size."
        )
    if (ways := settings.tensor_parallel_size) == 1:
        return
    config = card.transformer  # whose text tower is the reasoner
    if card.reasons and not card.guessed:
        config = read_json(model_files(card.source, ["config.json"], KEY) / "config.json")
    if reason := why_not_split(config, ways) if card.reasons else "the model has no reasoner":
        raise UserError(f"--tensor-parallel-size {ways}: {reason}. Lower it.")


def _as_trained(card: Card, adapter: str | None) -> Card:
    if adapter and (file := locate(adapter, "--adapter-path") / EMBODIMENTS_FILE).is_file():
        card = replace(card, embodiments=card.embodiments | declared(read_json(file), str(file)))
    card = card.taught(regime_in(locate(adapter, "--adapter-path")) if adapter else None)
    return replace(card, defaults=checked_defaults(card), policy=trained_conventions(card, adapter))


def require_runnable(sample: Sample, setup: Setup, dry: bool) -> None:
    settings = setup.settings
    problems = list(beyond_diffusers(sample, setup.card)) * (settings.backend == "diffusers")
    if sample.prompt_upsampling and not (setup.card.reasons or settings.upsampler.endpoint_url):
        problems.append("prompt_upsampling: there is no reasoner. Give --upsampler-endpoint-url.")
    if dry or settings.skip_invalid_samples:  # or else it fails alone, in its turn
        local = [path for path in sample.inputs.values() if "://" not in path]
        problems += [f"There is no file {path}." for path in local if not locate(path).is_file()]
    if problems:
        raise UserError(" ".join(problems))


def _refuse_own_outputs(jobs: Sequence[Job]) -> None:
    folders = {job.sample.output_dir for job in jobs}
    for job in jobs:
        for path in job.sample.inputs.values():
            folder, _, name = path.rpartition("/")
            if folder in folders and MADE.fullmatch(name):
                raise UserError(
                    f"{job.label} reads {path}, which this run may replace. Make it in a run of "
                    "its own, and give this one another name or output folder."
                )


def _check_adapter(plan: Plan, progress: Progress) -> None:
    adapted, towers = plan.setup.adapted, {job.tower for job in plan.jobs}
    if adapted and towers and adapted not in towers:
        raise UserError(
            f"--adapter-path: it adapts the {adapted}, which makes none of the samples."
        )
    if adapted and len(towers) > 1:
        progress.say(f"warning: --adapter-path applies only to the {adapted}'s samples.")
