"""Real vision-language architectures with tiny random weights, and rows that show media."""

import json
import random
import runpy
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from tests.support import ROOT

PACKED = ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "idefics3", "cosmos3_omni", "cosmos3_edge"]
GENERAL = "llava"  # takes the general path
SHAPES = runpy.run_path(str(ROOT / "recipes" / "data" / "moving_shapes.py"))

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
SPECIAL += ["<|image_pad|>", "<|video_pad|>", "<image>", "<fake_token_around_image>"]
SPECIAL += ["<end_of_utterance>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}"
    "{% elif p.type == 'image' %}IMAGE{% else %}VIDEO{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GENERATOR = {
    "layers.0.self_attn.add_q_proj.weight": torch.arange(12.0).view(3, 4).bfloat16(),
    "proj_in.weight": torch.ones(2, 2, dtype=torch.bfloat16),
}


def byte_tokenizer(template=None):
    vocab = {token: index for index, token in enumerate(SPECIAL + sorted(ByteLevel.alphabet()))}
    tokenizer = hf.Qwen2Tokenizer(vocab, [], eos_token="<|im_end|>", chat_template=template)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    return tokenizer


def write_vlm(folder, model_type, **vision):
    torch.manual_seed(0)
    values = _config(model_type)
    values["vision_config"] |= vision
    config = hf.AutoConfig.for_model(model_type, **values)
    model = hf.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    _processor(model_type).save_pretrained(folder)
    if model_type.startswith("cosmos3"):
        _as_pipeline(Path(folder), model)
    return Path(folder)


def _config(model_type):
    text = {"vocab_size": 288, "hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"initializer_range": 0.1, "eos_token_id": 2, "pad_token_id": 0, "bos_token_id": None}
    vision = {"hidden_size": 64, "intermediate_size": 64, "patch_size": 4}
    siglip = vision | {"num_hidden_layers": 2, "num_attention_heads": 2}
    if model_type in ("idefics3", GENERAL):
        return {
            "text_config": text | {"model_type": "llama"},
            "vision_config": siglip | {"image_size": 16},
            "image_token_id": SPECIAL.index("<image>"),
        } | ({"scale_factor": 2, "pad_token_id": 0} if model_type == "idefics3" else {})
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    text["rope_parameters"] = rope
    marks = {"vision_start": 3, "vision_end": 4, "image": 5, "video": 6}
    config = {f"{name}_token_id": token for name, token in marks.items()} | {"text_config": text}
    if model_type == "cosmos3_edge":
        projector = {"input_hidden_size": 64, "merger_intermediate_size": 64, "out_hidden_size": 64}
        sizes = {"projector_hidden_size": 64, "projector_config": projector}
        return config | sizes | {"vision_config": siglip | {"num_patches": 16}}
    rope["mrope_interleaved"] = True
    vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
    vision |= {"initializer_range": 0.1, "deepstack_visual_indexes": [0]}
    if model_type == "qwen3_vl_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    if model_type == "qwen3_5":
        vision["deepstack_visual_indexes"] = []
        rope |= {"partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    return config | {"vision_config": vision}


def _processor(model_type):
    tokenizer = byte_tokenizer()
    if model_type == "idefics3":
        images = hf.Idefics3ImageProcessor(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        )
        return hf.Idefics3Processor(images, tokenizer, 4, TEMPLATE.replace("IMAGE", "<image>"))
    if model_type == GENERAL:
        images = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
        template = TEMPLATE.replace("IMAGE", "<image>")
        return hf.LlavaProcessor(
            images, tokenizer, 4, "default", template, num_additional_image_tokens=1
        )
    template = TEMPLATE
    for kind in ("image", "video"):
        template = template.replace(kind.upper(), f"<|vision_start|><|{kind}_pad|><|vision_end|>")
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    kinds = (hf.Qwen3VLProcessor, hf.Qwen2VLImageProcessor, hf.Qwen3VLVideoProcessor)
    if model_type == "cosmos3_edge":
        kinds = (
            hf.Cosmos3EdgeProcessor,
            hf.Cosmos3EdgeImageProcessor,
            hf.Cosmos3EdgeVideoProcessor,
        )
    return kinds[0](kinds[1](**sizes), tokenizer, kinds[2](**sizes), chat_template=template)


def _as_pipeline(folder, model):
    """Cosmos3's layout: Diffusers' names, the generator in the reasoner's file, and other parts."""
    names = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "o_proj": "to_out"}
    names |= {"q_norm": "norm_q", "k_norm": "norm_k", "fc1": "up_proj", "fc2": "down_proj"}
    text, vision = dict(GENERATOR), {}
    for name, tensor in model.state_dict().items():
        if name.startswith(("model.language_model.", "lm_head.")):
            parts = name.removeprefix("model.language_model.").split(".")
            text[".".join(names.get(part, part) for part in parts)] = tensor
        else:
            flat = model.config.model_type == "cosmos3_omni"
            vision[name.removeprefix("model.visual.") if flat else name] = tensor
    (folder / "model.safetensors").unlink()
    files = {
        "transformer/diffusion_pytorch_model.safetensors": text,
        "vision_encoder/model.safetensors": vision,
        "vae/diffusion_pytorch_model.safetensors": {"decoder.weight": torch.ones(3)},
    }
    for file, tensors in files.items():
        (folder / file).parent.mkdir()
        save_file(tensors, folder / file, {"format": "pt"})
    index = {key: file for file in list(files)[:2] for key in load_file(folder / file)}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    (folder / "model_index.json").write_text('{"_class_name": "Cosmos3OmniPipeline"}')


def write_image(path, width, height, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return {"type": "image", "image": str(path)}


def write_video(path, seed):
    frames = SHAPES["frames_to_the_right"](random.Random(seed))
    SHAPES["write_clip"](path, [frame.resize((32, 24)) for frame in frames])
    return {"type": "video", "video": str(path)}


def chats(folder):
    """With a picture, two, the first again, none, a clip, and one that comes after a reply."""
    wide, tall = write_image(folder / "a.png", 32, 16, 0), write_image(folder / "b.png", 16, 24, 1)
    other, clip = write_image(folder / "c.png", 32, 16, 2), write_video(folder / "d.mp4", 0)

    def turn(media, question, reply):
        return [
            {"role": "user", "content": [*media, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": reply}]},
        ]

    return [
        turn([wide], "What?", "Noise."),
        turn([other], "What?", "Noise."),
        turn([tall, wide], "Alike?", "No"),
        turn([wide], "What?", "Nothing much."),
        turn([], "Hi", "Hello."),
        turn([clip], "Which way?", "Right."),
        turn([], "Look", "Where?") + turn([tall], "Here", "I see."),
    ]
