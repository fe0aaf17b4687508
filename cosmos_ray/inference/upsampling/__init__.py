"""Have a language model turn a short prompt into the JSON caption that Cosmos3 was trained on."""

from cosmos_ray.inference.upsampling.reply import cleaned, is_upsampled
from cosmos_ray.inference.upsampling.request import Draft, request_for
from cosmos_ray.inference.upsampling.settings import UpsamplerSettings, ask_endpoint

__all__ = ["Draft", "UpsamplerSettings", "ask_endpoint", "cleaned", "is_upsampled", "request_for"]
