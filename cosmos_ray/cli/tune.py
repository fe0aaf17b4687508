"""Search for the best values of a recipe's keys."""

import argparse

from cosmos_ray import extras
from cosmos_ray.cli.flags import add_field, given_under
from cosmos_ray.cli.train import UNFINISHED
from cosmos_ray.progress import Console
from cosmos_ray.storage.workdir import in_ray_job
from cosmos_ray.tuning.settings import TuneSettings, read_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", help="as for `train`")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="fixed values, and those to search: 'rl.optimizer.lr=tag(log,interval(1e-6,1e-3))', "
        "'rl.optimizer.warmup_steps=range(0,50,10)', rl.optimizer.schedule=linear,cosine",
    )
    for key, field in TuneSettings.model_fields.items():
        add_field(parser, key, f"search.{key}", field)
    parser.add_argument(
        "--dry-run", action="store_true", help="check the space and the data, and start nothing"
    )


def run(arguments: argparse.Namespace) -> int:
    settings = read_flags(given_under("search", arguments))
    extras.require("tune", "A search")
    with Console() as console:
        from cosmos_ray.tuning import driver
        from cosmos_ray.tuning.search import Search

        search = Search(arguments.recipe, arguments.overrides, settings)
        if arguments.dry_run:
            driver.dry_run(search, console)
            return 0
        finished = driver.run(search, console)
    return UNFINISHED if in_ray_job() and not finished else 0
