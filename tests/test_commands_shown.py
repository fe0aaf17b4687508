"""Every command in the manual, the skills and the recipes' advice, and every recipe.

Each of ours has its flags and keys checked, and in the slow part is dry-run on small files, or run.
"""

import re
import socket
import threading
import tomllib
import warnings
from contextlib import ExitStack
from http.server import ThreadingHTTPServer
from importlib.util import find_spec

import pytest

from cosmos_ray import __version__
from cosmos_ray.algorithms import ALGORITHMS
from cosmos_ray.cli import generate_flags, serve, suite, tune_prompt
from cosmos_ray.cli.flags import given_under
from cosmos_ray.cli.main import COMMANDS as SUBCOMMANDS
from cosmos_ray.cli.main import main, parse
from cosmos_ray.controller.stages import load, recipes_of
from cosmos_ray.evaluation.suite.settings import EvalSettings, RecordSettings
from cosmos_ray.tuning.settings import read_flags
from tests.manual import COMMANDS, Command, shell_lines
from tests.support import ROOT

OURS = [command for command in COMMANDS if command.ours]
SLURM = "cluster_configs/slurm.sbatch"
# Its arguments are a recipe and overrides.
OURS += [
    Command(place, ("cosmos-ray", "train", *rest))
    for place, words in COMMANDS
    if SLURM in words and (rest := words[words.index(SLURM) + 1 :])
]

# Other people's programs, and why they are not run. The files of ours that they name must exist.
NOT_RUN = {
    "make": "CI is made of its targets. Here they must exist",
    "pip": "it installs. The extras must exist",
    "uv": "the same",
    "apt-get": "it installs; .ci/run has the same packages",
    "curl": "it needs a server, as tests/serving has. The route must exist",
    "ray": "it needs a cluster, as tests/cluster has. Ray parses the arguments",
    "serve": "the same, with tests/deployment",
    "kubectl": "it needs Kubernetes; tests/deployment validates the manifests and the secrets",
    "docker": "it needs a daemon; tests/deployment checks the file",
    "sbatch": "it needs Slurm; tests/deployment runs the script",
    "scancel": "the same",
    "prometheus": "tests/monitoring runs it with that file",
    "python": "a benchmark takes minutes or a GPU, and the tests import the script for clips",
    "pytest": "it runs these tests",
}
SHELL = {".", "cd", "echo", "export", "for", "install", "ln", "mkdir", "openssl", "tr", "umask"}
NO_DRY_RUN = ("doctor", "export", "recipes", "upsample")  # so these really run
# Recipes that cannot start as they are shipped, and what they then ask for.
INCOMPLETE = {"grpo/alpagym": "model.family"}


def program_of(command):
    return command.words[0].rpartition("/")[2]


def commands_of(*programs):
    return [command for command in COMMANDS if program_of(command) in programs]


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A folder with the pages' own files, their variables, and no network beyond loopback."""
    from tests.stand_ins import write_texts

    def only_loopback(host, *rest, resolve=socket.getaddrinfo, **options):
        assert host == "127.0.0.1", f"it reached for {host}: add a name to tests/stand_ins.py"
        return resolve(host, *rest, **options)

    write_texts(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    for name in ("http_proxy", "https_proxy", "all_proxy", "HF_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    for command in commands_of("export"):
        for name, _, value in (word.partition("=") for word in command.words[1:]):
            monkeypatch.setenv(name, value.replace("OUTPUT", "0123456789abcdef"))
    return tmp_path


def test_the_reader_tells_commands_from_formulas_and_splits_them():
    text = "```\nhelm install 'a: b' # it's  new\n```\n```\nmean = x - dt\n```\n```text\nls\n```\n"
    assert list(shell_lines(text)) == ["helm install 'a: b' # it's  new"]
    shown = {command.words for command in COMMANDS}
    assert {("ln", "-sfn", "step-40", "current"), ("openssl", "rand", "-hex", "32")} <= shown
    # `save` stands only in sentences, and tests/cluster runs it.
    assert {command.ours[0] for command in OURS} | {"save"} == SUBCOMMANDS.keys()


def test_no_command_goes_unchecked():
    known = {"cosmos-ray", *NOT_RUN, *SHELL}
    unknown = [str(command) for command in COMMANDS if program_of(command) not in known]
    assert not unknown, "add the program to NOT_RUN, or mark a block that has no commands as text"


def test_the_flags_and_keys_of_our_commands_are_valid(workplace):
    algorithms = set()
    for command in OURS:
        print(command)
        arguments = parse(command.ours)
        if arguments.command == "train":
            recipe = load(arguments.recipe, arguments.overrides)
            algorithms |= {each.algorithm for each in recipes_of(recipe)}
        elif arguments.command == "tune":
            read_flags(given_under("search", arguments))
        elif "--suite" in command.ours:
            kind = RecordSettings if arguments.command == "record" else EvalSettings
            suite.settings_from(arguments, kind)
        elif arguments.command in ("generate", "eval") and arguments.checkpoint_path:
            generate_flags.settings_from(arguments)
        elif arguments.command == "serve":
            serve.settings_from(arguments)
        elif arguments.command == "tune-prompt":
            tune_prompt.settings_from(arguments)
    assert algorithms >= set(ALGORITHMS)


def test_what_other_programs_are_given_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    for command in COMMANDS:
        line = " ".join(command.words)
        paths = re.findall(r"[ =]((?:cluster_configs|deployments|recipes|tests)/[\w./-]+)", line)
        if command.place == "performance.md":
            paths += [f"tests/benchmarks/{name}" for name in re.findall(r" (\w+\.py)", line)]
        assert [path for path in paths if not (ROOT / path).exists()] == [], command
    for command in commands_of("make"):
        assert {word for word in command.words[1:] if "=" not in word} <= set(targets), command
    for command in commands_of("pip", "uv"):
        line = " ".join(command.words)
        extras = re.findall(r"\w+", " ".join(re.findall(r"\[(.*?)\]", line)))
        assert set(extras) <= project["optional-dependencies"].keys(), command
        assert set(re.findall(r"cosmos_ray-([\d.]+)-", line)) <= {__version__}, command


@pytest.mark.slow
def test_curl_asks_for_routes_that_exist():
    from cosmos_ray.serving.routes import chat, generation, status

    routes = [route for each in (chat, generation, status) for route in each.router.routes]
    for command in commands_of("curl"):
        (path,) = re.findall(r"http://[^/]*(\S*)", " ".join(command.words))
        method = "POST" if {"-d", "-F"} & set(command.words) else "GET"
        assert any(r.path_regex.match(path) and method in r.methods for r in routes), command


@pytest.mark.slow
def test_ray_parses_its_commands(monkeypatch):
    with warnings.catch_warnings(action="ignore"):  # Ray Serve's, about Pydantic
        from ray.scripts.scripts import cli as ray
        from ray.serve.scripts import cli as ray_serve
    monkeypatch.chdir(ROOT)
    for command in commands_of("ray", "serve"):
        (program, *words), found = command.words, {"ray": ray, "serve": ray_serve}
        parser = found[program]
        while hasattr(parser, "commands"):
            parser = parser.commands[words.pop(0)]
        with parser.make_context(program, words) as context:  # which runs nothing
            entry_point = list(context.params.get("entrypoint", ()))
        assert entry_point[3:] == (command.ours or []), command


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    from tests.stand_ins import StandIns

    return StandIns(tmp_path_factory.mktemp("stand_ins"))


def served(flag, stack):
    """The address of a server of the tests' own, for a command that must ask one."""
    from tests.evaluation.test_suite import openpi_server
    from tests.inference.test_upsampling import Handler

    if flag == "--policy-address":
        return f"ws://{stack.enter_context(openpi_server(None))}"
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    server.script, server.bodies, server.models = [], [], ["only"]
    threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
    stack.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}"


@pytest.mark.slow
@pytest.mark.parametrize("command", OURS, ids=lambda command: str(command)[:120])
def test_it_passes_a_dry_run_or_runs(command, workplace, stand_ins, capsys):
    words = [word.replace("s3://", "") for word in command.ours]
    name, named = words[0], " ".join(words)
    if "groot" in named:
        pytest.importorskip("lerobot")
    if name in ("train", "tune"):
        words.append("job.output_dir=run")
        fixed = parse(words).overrides if name == "train" else words[-1:]
        loaded = load(words[1], fixed)
        named += "".join(map(repr, recipes_of(loaded)))
        words += ["cluster.device=cuda"] * ("80 GB" in loaded.about.hardware)
        if "outputs/train/" in named:  # a tiny one is like no published model
            words.append(f"model.base={stand_ins.get('generator')}")
    if "-o" in words and len(words) > 3:
        words[words.index("-o") + 1] = "out"
    stand_ins.link(workplace, command.place, named)
    with ExitStack() as stack:
        for flag in {"--endpoint-url", "--policy-address"} & set(words):
            words[words.index(flag) + 1] = served(flag, stack)
        status = main(words[:1] + ["--dry-run"] * (name not in NO_DRY_RUN) + words[1:])
    errors = capsys.readouterr().err
    wanted = INCOMPLETE.get(" ".join(command.ours[1:]))
    if "--tensor-parallel-size" in words and not find_spec("vllm"):
        wanted = "the extra `vllm`"
    if wanted:
        assert status == 2 and wanted in errors, errors
    else:
        assert status == 0, errors
