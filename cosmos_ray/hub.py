"""Models and data sets from the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Any

from cosmos_ray.errors import UserError

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def download(name: str, key: str, **selection: Any) -> Path:
    """The cached folder of the repository that the setting `key` names."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, **selection))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{key}: {name} is not a file or folder here, and the Hub did not provide it "
            f"({str(error).strip().splitlines()[0]}). Check the name, the network and HF_TOKEN."
        ) from error
