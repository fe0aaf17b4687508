"""Small files in the place of all that the manual's commands name: models, data and earlier runs.

A Hub name is a relative path too, so a folder of that name takes the place of the download.
"""

import functools
import json
import re
import shutil
from pathlib import Path

import transformers

from cosmos_ray.config.catalog import RECIPES
from tests import cosmos3, groot, pi05, policies, robots, support, upstream, vision
from tests.manual import PAGES, blocks
from tests.support import ROOT, write_rows

_DOCS = ROOT / "docs"
_TOML = '[job]\nexperiment = "vision_sft_nano"\n[checkpoint]\n'
_TOML += 'load_path = "${oc.env:BASE_CHECKPOINT_PATH}"\n'
_STATISTICS = {"global_raw": {"q01": [-1] * 10, "q99": [1] * 10}}
_FLOW = re.search(r"(?s)# tiny_flow.py.*?(?=```)", PAGES[_DOCS / "extending.md"])[0]

# The pages' own examples, and the files that they only describe.
TEXTS = {
    named[1]: block
    for text in PAGES.values()
    for block in blocks(text, "python")
    if (named := re.match(r"# (\w+\.py)", block))
} | {
    "my_rewards.py": blocks(PAGES[_DOCS / "rewards.md"], "python")[0],
    "driver.py": _FLOW.replace("TinyFlow", "Driver"),
    "two.yaml": blocks(PAGES[_DOCS / "stages.md"], "yaml")[0],
    "outputs/sft_quickstart/tune/best.yaml": "defaults: [/sft/quickstart]",
    "vision_sft_nano.toml": _TOML,
    "cubes.json": re.search(r"echo '(.*)' > cubes.json", PAGES[_DOCS / "generate.md"])[1],
    "samples.jsonl": '{"prompt": "A cube."}',
    "bucket/samples/a.jsonl": '{"prompt": "A cube."}',
    "questions.jsonl": '{"prompt": "Why?", "model_mode": "reasoner"}',
    "prompts.txt": "".join(f"A red ball, number {n}.\n" for n in range(12)),
    "faq.txt": "".join(f"What is {n} + 1? => {n + 1}\n" for n in range(12)),
    "stats.json": json.dumps(_STATISTICS),
}
TEXTS["data/prompts.txt"] = TEXTS["prompts.txt"]

# By the method of `StandIns` that makes them.
NAMES = {
    "language_model": """HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-360M-Instruct
        Qwen/Qwen2.5-1.5B-Instruct Qwen/Qwen2.5-3B-Instruct Qwen/Qwen3-0.6B Qwen/Qwen3.8-27B
        my-model outputs/my_sft""",
    "olmo": "allenai/OLMo-2-0425-1B-Instruct",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "pickscore": "yuvalkirstain/PickScore_v1",
    "generator": """nvidia/Cosmos3-Edge Cosmos3-Nano checkpoints/Cosmos3-Nano
        nvidia/Cosmos3-Nano-Policy-DROID my-policy my-libero-policy outputs/sft_transfer_nano""",
    "wide_generator": "nvidia/Cosmos3-Nano nvidia/Cosmos3-Super Cosmos3-Super",
    "causal_generator": "outputs/distill_quickstart",
    "their_run": "outputs/train/cosmos3/sft/vision_sft_nano",
    "pi05_base": "lerobot/pi05_base",
    "pi05_for_libero": """RLinf/RLinf-Pi05-LIBERO-SFT outputs/ppo_libero_pi05
        outputs/sft_policy_pi05""",
    "groot_base": "nvidia/GR00T-N1.7-3B",
    "groot_for_libero": "nvidia/GR00T-N1.7-LIBERO/libero_spatial outputs/ppo_libero_groot",
    "grpo_run": """outputs/mine outputs/grpo_quickstart outputs/sft_quickstart
        outputs/dpo_quickstart outputs/opd_quickstart outputs/ppo_quickstart""",
    "lora_run": "outputs/lora",
    "shapes_run": """outputs/sft_world_quickstart outputs/sft_transfer_quickstart outputs/clips
        outputs/bright outputs/nft_motion outputs/nft_quickstart outputs/flow_grpo_quickstart""",
    "cosmos3_policy_run": "outputs/libero outputs/sft_policy_libero outputs/sft_policy_droid",
    "libero_run": "outputs/bowl outputs/sft_libero_small outputs/ppo_libero_small",
    "push_run": "outputs/sft_policy_quickstart outputs/ppo_policy_quickstart",
    "slider_run": "outputs/clone outputs/slide checkpoints/driver",
    "generated": "outputs/eval outputs/samples",
    "sums": "rows.jsonl",
    "chats": "chats.jsonl",
    "pairs": "pairs.jsonl",
    "train_rows": "train.jsonl",
    "val_rows": "val.jsonl",
    "test_rows": "test.jsonl",
    "gsm8k": "openai/gsm8k",
    "prompts_and_pairs": "trl-lib/ultrafeedback_binarized HuggingFaceTB/Countdown-Task-GOLD",
    "clips": "clips my_clips data/clips my_drives data/drives",
    "control_rows": "my_rows.jsonl",
    "clip_pairs": "data/pairs",
    "their_clips": "data/bridge",
    "video_questions": "data/motion data/shuffled data/videophy2 videophy2_val",
    "libero_episodes": "data/bowl data/libero_bowl data/libero_10 data/libero_goal data/episodes",
    "droid_episodes": "data/droid",
    "arm_episodes": "data/my_arm",
    "slider_episodes": "data/slider",
    "recipes": "recipes",
}
# Where a name means something else.
EXCEPTIONS = {
    "simulators.md": {"outputs/mine": "libero_run"},
    "nft/quickstart": {"my.py": "picture_reward"},
    "flow_grpo/quickstart": {"my.py": "picture_reward"},
}


def write_texts(folder):
    for name, text in TEXTS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


class StandIns:
    """Each method makes one in a new folder, and returns its path if that is not the folder."""

    def __init__(self, root):
        self._root = root
        self.get = functools.cache(self._make)

    def link(self, folder, place, words):
        """Those that `words` name, for a command of that page or recipe."""
        kinds = {name: kind for kind, names in NAMES.items() for name in names.split()}
        for name, kind in (kinds | EXCEPTIONS.get(place, {})).items():
            if re.search(rf"(?<![\w/-]){re.escape(name)}(?![\w-]|/tune/)", words):
                (link := folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.rmtree(link, ignore_errors=True)
                link.unlink(missing_ok=True)
                link.symlink_to(self.get(kind))

    def _make(self, kind):
        (folder := self._root / kind).mkdir()
        return Path(getattr(self, kind)(folder) or folder)

    def _run(self, folder, recipe, *overrides):
        own = [f"job.output_dir={folder}/run", "rl.max_steps=1", "cluster.device=cpu"]
        return support.train(recipe, *own, *overrides).output_dir

    def language_model(self, folder):
        support.write_model(folder, max_position_embeddings=8192)

    def olmo(self, folder):
        support.write_model(folder, "olmo2", max_position_embeddings=8192)

    def smolvlm(self, folder):
        vision.write_vlm(folder, "idefics3")

    def pickscore(self, folder):
        tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.CLIPConfig(text_config=tower, vision_config=tower)
        transformers.CLIPModel(config).save_pretrained(folder)
        words = {"a": 0, "<|startoftext|>": 1, "<|endoftext|>": 2}
        transformers.CLIPProcessor(
            transformers.CLIPImageProcessor(), transformers.CLIPTokenizer(vocab=words, merges=[])
        ).save_pretrained(folder)

    def generator(self, folder):
        reasoner = vision.write_vlm(folder / "reasoner", "cosmos3_omni")
        return cosmos3.write_checkpoint(folder / "whole", "nano", reasoner)

    def wide_generator(self, folder):
        """With heads for eight ranks, if only by its config."""
        shutil.copytree(self.get("generator"), folder, dirs_exist_ok=True)
        config = json.loads((file := folder / "transformer/config.json").read_text())
        file.write_text(json.dumps(config | {"num_attention_heads": 8}))

    def causal_generator(self, folder):
        cosmos3.write_checkpoint(folder, "causal")

    def their_run(self, folder):
        upstream.write_run(folder, upstream.network(self.get("generator")))

    def pi05_base(self, folder):
        pi05.write_pi05(folder, "lerobot")

    def pi05_for_libero(self, folder):
        pi05.write_pi05(folder)

    def groot_base(self, folder):
        groot.write_groot(folder, base=True)

    def groot_for_libero(self, folder):
        groot.write_groot(folder)

    def grpo_run(self, folder):
        recipe = support.write_recipe(folder, self.get("language_model"))
        return self._run(folder, recipe, "rl.validation.enabled=true")

    def lora_run(self, folder):
        recipe = support.write_recipe(folder, self.get("language_model"), algorithm="sft")
        return self._run(folder, recipe, "rl.adapters.rank=2")

    def shapes_run(self, folder):
        quick = ["rl.validation.enabled=false", "rl.batch_per_replica=1"]
        return self._run(folder, "sft/world_quickstart", *quick)

    def cosmos3_policy_run(self, folder):
        start, data = robots.write_blank_policy(folder / "start"), self.get("arm_episodes")
        return self._run(folder, robots.write_policy_recipe(folder, start, data))

    def libero_run(self, folder):
        return self._run(folder, "sft/libero_small", f"data.path={self.get('libero_episodes')}")

    def push_run(self, folder):
        return self._run(folder, "sft/policy_quickstart")

    def slider_run(self, folder):
        write_texts(folder)
        data, family = self.get("slider_episodes"), f"model.family={folder}/driver.py:Driver"
        return self._run(folder, "sft/policy_quickstart", f"data.path={data}", family)

    def slider_episodes(self, folder):
        write_texts(folder)
        words = ["--suite", f"{folder}/slider.py:Slider", "--scripted", "--starts", "0-11"]
        assert policies.play("record", folder / "episodes", *words) == 0
        return folder / "episodes"

    def generated(self, folder):
        (folder / "cube.json").write_text('{"prompt": "red", "num_frames": 1, "num_steps": 1}')
        flags = ["--checkpoint-path", self.get("shapes_run"), "--no-guardrails"]
        cosmos3.run("-i", folder / "cube.json", "-o", folder / "out", *flags)
        return folder / "out"

    def picture_reward(self, folder):
        (folder / "my.py").write_text(TEXTS["look.py"].replace("brightness", "score"))
        return folder / "my.py"

    def sums(self, folder):
        return write_rows(folder / "rows.jsonl", support.sums(12))

    def train_rows(self, folder):
        return write_rows(folder / "rows.jsonl", support.sums(12)[:4])

    def val_rows(self, folder):
        return write_rows(folder / "rows.jsonl", support.sums(12)[4:8])

    def test_rows(self, folder):
        return write_rows(folder / "rows.jsonl", support.sums(12)[8:])

    def chats(self, folder):
        turns = [
            [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "1"}]
            for row in support.sums(12)
        ]
        return write_rows(folder / "rows.jsonl", [{"messages": each} for each in turns])

    def pairs(self, folder):
        rows = [{"prompt": f"{n}+1=", "chosen": "1", "rejected": "2"} for n in range(12)]
        return write_rows(folder / "train.jsonl", rows)

    def prompts_and_pairs(self, folder):
        self.pairs(folder)

    def gsm8k(self, folder):
        for split, numbers in {"train": range(12), "test": range(12, 16)}.items():
            rows = [{"question": f"{n}+1=", "answer": f"#### {n + 1}"} for n in numbers]
            write_rows(folder / f"{split}.jsonl", rows)

    def _copies(self, folder, *endings):
        """Twelve clips for each ending, which differ by a byte after their last frame."""
        video = (RECIPES / "data/outline/circle.mp4").read_bytes()
        for n in range(12):
            for ending in endings:
                (folder / f"{n}{ending}").write_bytes(video + bytes([n]))
        return range(12)

    def clips(self, folder):
        for n in self._copies(folder, ".mp4", ".wsm.mp4"):
            (folder / f"{n}.txt").write_text(f"A red ball, number {n}.")

    def control_rows(self, folder):
        rows = [
            {"caption": "A ball."} | dict.fromkeys(("video", "depth", "seg"), f"{folder}/{n}.mp4")
            for n in self._copies(folder, ".mp4")
        ]
        return write_rows(folder / "rows.jsonl", rows)

    def clip_pairs(self, folder):
        rows = [
            {"prompt": "A ball.", "winner": f"{n}.mp4", "loser": f"{n}.bad.mp4"}
            for n in self._copies(folder, ".mp4", ".bad.mp4")
        ]
        write_rows(folder / "train.jsonl", rows)

    def their_clips(self, folder):
        (train := folder / "train").mkdir()
        window = {"start_frame": 0, "end_frame": 80, "temporal_interval": 1, "caption": "A ball."}
        rows = [
            {"uuid": str(n), "duration": 4, "vision_path": f"{n}.mp4", "t2w_windows": [window]}
            for n in self._copies(train, ".mp4")
        ]
        write_rows(train / "video_dataset_file.jsonl", rows)

    def video_questions(self, folder):
        entries = []
        for n in self._copies(folder, ".mp4"):
            asked = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "?"}]}
            turns = [asked, {"role": "assistant", "content": "left"}]
            (folder / f"{n}.json").write_text(json.dumps({"conversations": turns}))
            entries.append({"media": f"{n}.mp4", "conversation": f"{n}.json"})
        (folder / "meta.json").write_text(json.dumps(entries))

    def libero_episodes(self, folder):
        robots.write_episodes(folder, robots.libero_episodes(), fps=20)

    def droid_episodes(self, folder):
        robots.write_episodes(folder, robots.droid_episodes(), fps=15)

    def arm_episodes(self, folder):
        robots.write_episodes(folder, robots.episodes_of())

    def recipes(self, folder):
        return RECIPES
