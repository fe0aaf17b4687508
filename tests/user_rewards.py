"""Reward functions as a user would write them."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path


def digit_share(completion):
    return sum(character.isdigit() for character in completion) / 6


def trl_style(prompts, completions, completion_ids, answer, **kwargs):
    assert len(prompts) == len(completions) == len(completion_ids) == len(answer)
    texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
    return [float(text == right) for text, right in zip(texts, answer, strict=True)]


async def asynchronous(completions, **kwargs):
    return [len(text) for text in completions]


def only_letters(completion):
    return 1.0 if completion.isalpha() else None


def nan_for_the_first(completions, **kwargs):
    return [float("nan"), *map(digit_share, completions[1:])]


def endless_on_loop(completion):
    if completion == "loop":
        re.match(r"(a+)+$", "a" * 80 + "!")  # holds the GIL, and heeds no signal handler
    return 1.0


def with_alarm(completion):
    signal.signal(signal.SIGALRM, lambda *_: None)  # raises off the main thread
    return 1.0


def broken(completion):
    return 1 / 0


def crashing(completion):
    os._exit(3)


def too_few(completions, **kwargs):
    return [1.0]


def even_prompts_only(completion, prompt):
    return digit_share(completion) if int(prompt.partition("+")[0]) % 2 == 0 else 0.0


def gated(completion, trainer_state, gates):
    """Waits for as long as a file named after the step exists, and says that it is waiting."""
    gate = Path(gates, str(trainer_state.global_step))
    if gate.exists():
        gate.with_suffix(".reached").touch()
    while gate.exists():
        time.sleep(0.05)
    return digit_share(completion)


def waits_for_a_program(completion, pid_file):
    program = subprocess.Popen(["sleep", "600"])
    Path(pid_file).write_text(str(program.pid))
    return program.wait()


def purity(video):
    """1 for a clip that is all red or all blue, and 0 if its worst frame is their blend."""
    gaps = [abs(video / 255 - colour).mean((1, 2, 3)) for colour in [(1, 0, 0), (0, 0, 1)]]
    return 1 - 3 * min(gap.max() for gap in gaps)


def is_red(video):
    return float(video[..., 0].mean() > video[..., 2].mean())
