"""`tune-prompt` from start to end: check, search, test, report."""

from contextlib import closing

from cosmos_ray.errors import RunError, UserError
from cosmos_ray.progress import Progress
from cosmos_ray.storage import Place, locate, names_in
from cosmos_ray.storage.lease import lease
from cosmos_ray.storage.workdir import refuse_as_output
from cosmos_ray.tuning.prompts.examiner import Examiner
from cosmos_ray.tuning.prompts.judge import Judge, check_rows
from cosmos_ray.tuning.prompts.replies import REPLIES, Replies
from cosmos_ray.tuning.prompts.report import PROMPT, REPORT, TEST_REPLIES, summary, write_report
from cosmos_ray.tuning.prompts.rows import first_prompt, read_splits
from cosmos_ray.tuning.prompts.search import Search, calls_of_a_round, read_template
from cosmos_ray.tuning.prompts.settings import DATA_KEYS, SPLITS, PromptSettings
from cosmos_ray.tuning.prompts.views import views_for


def tune(settings: PromptSettings, progress: Progress, dry_run: bool) -> None:
    folder, endpoints = _folder(settings), settings.endpoints()
    template, splits = read_template(settings), read_splits(settings, progress)
    prompt, views = first_prompt(settings, splits), views_for(settings, splits)
    check_rows(settings, (each.example for rows in splits.values() for each in rows))
    train, validation, test = splits.values()
    if settings.minibatch_size > len(train):
        raise UserError(f"--minibatch-size: --train has only {len(train)} rows. Lower it.")
    least = len(views) * len(validation) + calls_of_a_round(settings, validation)
    if settings.max_calls < least:
        raise UserError(
            f"--max-calls: the baseline and one round may take {least} calls. Raise it, or use "
            "fewer validation rows."
        )
    progress.say(f"first prompt: {prompt!r:.200}" if prompt else "first prompt: none")
    progress.say(f"calls: at most {settings.max_calls} to search, and {2 * len(test)} to test")
    for each in endpoints:
        progress.doing(f"asking {each.url} for its model")
        model = each.named_model or "the only model" if dry_run else each.model
        progress.say(f"{each.purpose.name}: {model} at {each.url}")
    if dry_run:
        return

    with lease(folder, progress.say, "-o"), closing(Judge(settings)) as judge:
        fields = (settings.request_args, settings.reflection_request_args)
        task, reflector = (
            Replies(each, folder, None if "seed" in own else settings.seed)
            for each, own in zip(endpoints, fields, strict=True)
        )
        examine = Examiner(task, judge, settings.concurrency, progress)
        search = Search(settings, template, examine, reflector)
        about = {
            "rows": {split: len(rows) for split, rows in splits.items()},
            "models": {each.purpose.name: each.model for each in endpoints},
            "settings": settings.model_dump(mode="json", exclude={"data"})
            | settings.data.model_dump(mode="json", include={*DATA_KEYS}),
        }
        try:
            search.run(prompt, views, train, validation)
            report = write_report(folder, search, examine, test, about)
        except RunError as error:
            raise RunError(f"{error} The same command goes on from the saved replies.") from None
    progress.say(summary(report))
    sent = len(task.sent) + len(reflector.sent)
    progress.say(f"wrote {folder / PROMPT} and {REPORT}, after {sent} new requests")


def _folder(settings: PromptSettings) -> Place:
    refuse_as_output(folder := locate(settings.output_dir, "-o"), "-o")
    if folder.is_file():
        raise UserError(f"-o: {folder} is a file. Name a folder.")
    names = set(names_in(folder))
    if (taken := names & {PROMPT, REPORT, TEST_REPLIES}) and REPLIES not in names:
        raise UserError(f"-o: {folder} has another {min(taken)}. Name another folder.")
    for split in SPLITS:
        if str(locate(getattr(settings, split), f"--{split}")) == str(folder):
            raise UserError(
                f"-o: a rerun would read the results as --{split}. Name another folder."
            )
    start = settings.system_prompt_file
    if start and str(locate(start, "--system-prompt-file")) == str(folder / PROMPT):
        raise UserError("-o: the result would replace --system-prompt-file. Name another folder.")
    return folder
