"""Write a checkpoint as safetensors that Transformers, vLLM or Diffusers load."""

import argparse

from cosmos_ray.errors import UserError
from cosmos_ray.progress import Console
from cosmos_ray.storage import locate, names_in
from cosmos_ray.storage.workdir import refuse_as_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT")
    parser.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="a new or empty folder, or s3://"
    )
    parser.add_argument(
        "--best", action="store_true", help="the run's best validated checkpoint, not its latest"
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: the precision that the run computed in, or float32 for an adapter",
    )
    form = parser.add_mutually_exclusive_group()
    for name, meaning in (("adapter", "only the adapter, for PEFT"), ("merged", "the whole model")):
        form.add_argument(
            f"--{name}",
            dest="form",
            action="store_const",
            const=name,
            help=f"after LoRA: {meaning}",
        )
    parser.add_argument("--weights", choices=["ema", "live"], help="default: ema, if it was kept")
    parser.add_argument("--base", metavar="MODEL", help="the starting model, if it has moved")


def run(arguments: argparse.Namespace) -> int:
    from cosmos_ray.checkpoint.store import find_checkpoint

    checkpoint = find_checkpoint(locate(arguments.source, "export"), arguments.best)
    target = locate(arguments.output, "--output")
    refuse_as_output(target, "--output")
    if target.is_file() or names_in(target):
        raise UserError(f"--output: {target} exists and is not empty. Choose another folder.")
    with Console() as console:
        console.doing(f"exporting {checkpoint.folder}")
        from cosmos_ray.checkpoint.export import export

        checkpoint.verify()
        choices = arguments.dtype, arguments.form, arguments.base, arguments.weights
        which = export(checkpoint, target, *choices)
        console.say(f"exported step {checkpoint.manifest.step} to {target}{which}")
    return 0
