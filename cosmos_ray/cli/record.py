"""Record a policy's episodes, or a scripted controller's, as a LeRobot data set."""

import argparse
from functools import partial

from cosmos_ray.cli import suite
from cosmos_ray.evaluation.suite.settings import RecordSettings

run = partial(suite.run, kind=RecordSettings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suite.add_arguments(parser, RecordSettings)
