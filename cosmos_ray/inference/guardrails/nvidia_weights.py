"""Where the weights of NVIDIA's guardrail are, and what to do when they are out of reach."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from cosmos_ray.errors import UserError
from cosmos_ray.hub import HUB_NAME
from cosmos_ray.inference.guardrails.settings import GuardrailSettings
from cosmos_ray.storage import Place, files_in, locate
from cosmos_ray.storage.copies import mirror

GATED_REPOSITORY, TEXT_MODEL = "nvidia/Cosmos-1.0-Guardrail", "Qwen/Qwen3Guard-Gen-0.6B"
FACE_DETECTOR = "face_blur_filter/Resnet50_Final.pth"
ALTERNATIVES = (
    "Or use checks of your own instead (--guardrail-blocklist FILE, --guardrail-classifier "
    "FILE.py:NAME), or none (--no-guardrails)."
)


@dataclass(frozen=True)
class Weights:
    name: str
    flag: str
    needed: tuple[str, ...]  # patterns that must each match a file; the first is a file's name
    fetched: tuple[str, ...]

    def require(self) -> None:
        """Downloads nothing."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if folder := self._given_folder():
            if missing := self._missing_from(folder):
                raise UserError(
                    f"{self.flag}: {folder} has no {missing}. Copy the whole repository there. "
                    + ALTERNATIVES
                )
        elif not self._is_cached():
            try:
                get_hf_file_metadata(hf_hub_url(self.name, self.needed[0]))
            except Exception as error:  # the HTTP client's own errors share no base with the Hub's
                raise self._out_of_reach(error) from error

    def fetch(self) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        if folder := self._given_folder():
            return mirror(folder, self._files_in(folder))
        try:
            with disable_progress_bars():
                return Path(snapshot_download(self.name, allow_patterns=list(self.fetched)))
        except Exception as error:
            raise self._out_of_reach(error) from error

    def identity(self) -> list[str]:
        if folder := self._given_folder():  # sizes, since reading gigabytes would not be quick
            return [f"{name} {(folder / name).stat().st_size}" for name in self._files_in(folder)]
        return [self.name]

    def _given_folder(self) -> Place | None:
        """None for a name on the Hub."""
        place = locate(self.name, self.flag)
        if place.is_dir():
            return place
        if HUB_NAME.fullmatch(self.name):
            return None
        raise UserError(f"{self.flag}: there is no folder {place}. {ALTERNATIVES}")

    def _files_in(self, folder: Place) -> list[str]:
        return [n for n in files_in(folder) if any(fnmatchcase(n, p) for p in self.fetched)]

    def _missing_from(self, folder: Place) -> str:
        names = self._files_in(folder)
        return ", ".join(p for p in self.needed if not any(fnmatchcase(n, p) for n in names))

    def _is_cached(self) -> bool:
        from huggingface_hub import try_to_load_from_cache

        file = try_to_load_from_cache(self.name, self.needed[0])
        if not isinstance(file, str):
            return False
        return not self._missing_from(Path(file).parents[self.needed[0].count("/")])

    def _out_of_reach(self, error: Exception) -> UserError:
        from huggingface_hub.errors import GatedRepoError

        status = getattr(getattr(error, "response", None), "status_code", None)
        access = f"accept its terms at https://huggingface.co/{self.name} and set HF_TOKEN"
        if isinstance(error, GatedRepoError):
            cause = f"is gated, and the Hub refused access (HTTP {status}): {access}."
        else:
            detail = f"HTTP {status}" if status else str(error).strip().partition("\n")[0]
            cause = (
                f"is no folder here, is not in the cache, and the Hub did not provide it "
                f"({detail or type(error).__name__}). Check the name, the network and "
                "HF_HUB_OFFLINE."
            )
            if self.name == GATED_REPOSITORY:
                cause += f" It is gated: {access}."
        return UserError(
            f"NVIDIA's guardrail needs {self.name}, which {cause} If you have a copy, pass "
            f"{self.flag} FOLDER. {ALTERNATIVES}"
        )


def weights_of(settings: GuardrailSettings) -> tuple[Weights, Weights]:
    """The blocklist with the face detector, and the text model."""
    lists = (f"blocklist/{part}/*" for part in ("custom", "exact_match", "whitelist", "nltk_data"))
    return (
        Weights(
            settings.weights or GATED_REPOSITORY,
            "--guardrail-weights",
            needed=(FACE_DETECTOR, *lists),
            fetched=(FACE_DETECTOR, "blocklist/*"),
        ),
        Weights(
            settings.text_model or TEXT_MODEL,
            "--guardrail-text-model",
            needed=("config.json", "tokenizer_config.json", "*.safetensors"),
            fetched=("*.json", "*.txt", "*.jinja", "*.safetensors"),
        ),
    )
