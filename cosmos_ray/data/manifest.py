"""Cosmos-Framework's `meta.json`: each row names a conversation file and its media."""

from typing import Any

from cosmos_ray.config.data import DataSettings
from cosmos_ray.data.columns import BadRow, Row
from cosmos_ray.data.json_files import read_document, read_json
from cosmos_ray.data.references import media_kind
from cosmos_ray.errors import UserError
from cosmos_ray.storage import Place

MANIFEST = "meta.json"


def is_manifest(path: Place) -> bool:
    try:
        _, first = next(read_json(path, DataSettings(path=str(path))), ("", None))
    except UserError:
        return True  # reading it will say what is wrong, where its neighbours would mislead
    except OSError:
        return False
    return isinstance(first, dict) and _conversation_file(Row(first)) is not None


def with_conversation(row: Row, folder: Place, settings: DataSettings) -> Row:
    """Any other row is left as it is."""
    if (name := _conversation_file(row)) is None:
        return row
    path = folder / name.strip().replace("\\", "/")
    try:
        document = read_document(path, settings.encoding)
    except OSError as error:
        raise BadRow(f"cannot read {path}: {error.strerror}. Mend `conversation`.") from None
    columns = document if isinstance(document, dict) else {"conversations": document}
    row = Row(row.values | columns)
    if (media := row.get("media")) is None:
        return row
    parts = _media_parts(row.get("conversations", "messages"))
    for part in parts:  # as written, they hold a placeholder such as `video_0`
        part[part["type"]] = media
    if parts:
        return row
    column = settings.image_column if media_kind(str(media)) == "image" else settings.video_column
    return Row(row.values | {column: media}) if column else row


def _conversation_file(row: Row) -> str | None:
    name = row.get("conversation")
    return name if isinstance(name, str) and name.strip().lower().endswith(".json") else None


def _media_parts(chat: Any) -> list[dict[str, Any]]:
    turns = [turn for turn in chat if isinstance(turn, dict)] if isinstance(chat, list) else []
    return [
        part
        for turn in turns
        if isinstance(turn.get("content"), list)
        for part in turn["content"]
        if isinstance(part, dict) and part.get("type") in ("image", "video")
    ]
