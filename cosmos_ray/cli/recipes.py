"""List the shipped recipes, with their purpose and hardware."""

import argparse

import yaml

from cosmos_ray.config.catalog import group_options, shipped_recipes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    for name, path in shipped_recipes().items():
        about = yaml.safe_load(path.read_bytes())["about"]
        print(f"{name}\n  {about['purpose']}\n  Hardware: {about['hardware']}\n")
    print("Config groups, chosen on the command line as GROUP=OPTION:")
    for group, options in group_options().items():
        print(f"  {group}: {', '.join(options)}")
    return 0
