"""Rows from WebDataset shards: tar files in which a sample's members share a name."""

import itertools
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from cosmos_ray.config.clips import SceneData
from cosmos_ray.config.data import DataSettings
from cosmos_ray.data.captioned import captioned
from cosmos_ray.data.clips import media_columns
from cosmos_ray.data.columns import BadRow, Records, Row, names_a_layout, plain
from cosmos_ray.data.controls import control_columns, control_in
from cosmos_ray.data.json_files import parse_json
from cosmos_ray.data.references import MAX_EMBEDDED_BYTES, media_kind
from cosmos_ray.errors import UserError
from cosmos_ray.protocols.batch import column_key
from cosmos_ray.storage import Place, text

MAX_MEMBERS = 1024  # of one sample
_NAMING_KEYS = {"image", "images", "video", "videos", "image_url", "video_url"}


class _Member(NamedTuple):
    key: str  # the name up to the first dot after its last slash
    name: str
    kind: str  # json, txt, image or video
    value: Any


class _StrictInfo(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        """`tarfile` would take a cut or damaged header for the archive's end."""
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf == bytes(tarfile.BLOCKSIZE):
                raise
            raise tarfile.ReadError(str(error)) from None


def read_shard(path: Place, settings: DataSettings) -> Records:
    for key, group in itertools.groupby(_members(path, settings), lambda member: member.key):
        origin = f"{path}, sample {key}"
        if len(members := list(itertools.islice(group, MAX_MEMBERS + 1))) > MAX_MEMBERS:
            raise UserError(f"{origin}: over {MAX_MEMBERS} members. Give each sample its own name.")
        try:
            yield origin, _sample(members, settings)
        except BadRow as error:
            raise UserError(f"{origin}: {error}") from None


def _members(path: Place, settings: DataSettings) -> Iterator[_Member]:
    packed = text.is_gzip(path)
    try:
        with (
            text.open_bytes(path) as file,
            tarfile.TarFile(fileobj=file, tarinfo=_StrictInfo) as tar,
        ):
            while info := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                folder, slash, name = info.name.rpartition("/")
                kind = media_kind(name) or name.rpartition(".")[2].lower()
                known = kind in ("json", "txt", "image", "video") and not name.startswith(".")
                if known and not info.isdir():
                    value = _value(tar, info, kind, path, packed, settings.encoding)
                    yield _Member(folder + slash + name.partition(".")[0], name, kind, value)
            while file.read(2**16):  # gzip checks its sum at the very end
                pass
    except tarfile.TarError as error:
        raise UserError(f"{path}: not a whole tar file ({error}). Copy or pack it again.") from None


def _value(
    tar: tarfile.TarFile, info: tarfile.TarInfo, kind: str, path: Place, packed: bool, encoding: str
) -> Any:
    origin, is_media = f"{path}, member {info.name}", kind in ("image", "video")
    if not info.isreg() or info.issparse():
        raise UserError(f"{origin}: not a plain file. Pack with `tar -h --hard-dereference`.")
    if is_media and not packed:
        return {"path": str(path), "offset": info.offset_data, "length": info.size}
    if info.size > (limit := MAX_EMBEDDED_BYTES if is_media else text.MAX_ROW_CHARACTERS):
        raise UserError(f"{origin}: over {limit} bytes. Shorten it; for media, gunzip the shard.")
    raw: Any = tar.extractfile(info)
    if is_media:
        return {"bytes": raw.read()}
    content = text.text_in(raw, origin, limit, encoding).strip()
    return parse_json(content, origin) if kind == "json" else content


def _sample(members: list[_Member], settings: DataSettings) -> dict[str, Any]:
    documents = [member.value for member in members if member.kind == "json"]
    plain(documents, depth=-1)  # for its limit on nesting
    texts = [member.value for member in members if member.kind == "txt"]
    media = [member for member in members if member.kind in ("image", "video")]
    if len(texts) > 1 or not (documents or (texts and media)):
        raise BadRow(
            "a sample needs a .json member, or media and one .txt, but has "
            f"{', '.join(member.name for member in members[:8])}. Its members must follow each "
            "other, as `tar --sort=name` packs them."
        )
    if sum(isinstance(each, dict) and names_a_layout(each, settings) for each in documents) > 1:
        raise BadRow(
            f"several rows have its name: {', '.join(member.name for member in members[:8])}. A "
            "sample's name ends at its first dot, so take the other dots out of the names."
        )
    if isinstance(settings, SceneData):
        scene = captioned(documents, "".join(texts), settings)
        return _with_clips(*_with_controls(scene, media, settings), settings)
    row: dict[str, Any] = {}
    for document in documents:
        row |= document if isinstance(document, dict) else {settings.messages_column: document}
    # img2dataset adds a .json that repeats the caption.
    repeated = texts and "caption" in row and not names_a_layout(row, settings)
    if repeated or not documents:  # the media alone is the prompt
        row[settings.prompt_column] = [{"role": "user", "content": ""}]
    if texts:
        row[settings.response_column] = texts[0]
    return _with_media(row, media, settings)


def _with_controls(
    row: dict[str, Any], media: list[_Member], settings: SceneData
) -> tuple[dict[str, Any], list[_Member]]:
    """The row with the members that are its controls, as 7.depth.mp4 is; and the other members."""
    others = [member for member in media if not control_in(member.name)]
    for name, columns in control_columns(settings).items():
        named = str(Row(row).get(*columns)).rpartition("/")[2]
        for member in media:
            ending = member.name.partition(".")[2]
            is_called = ending.partition(".")[0] in columns or control_in(member.name) == name
            if is_called or named in (member.name, ending):
                row = row | {columns[0]: member.value}
                others = [each for each in others if each is not member]
    return row, others


def _with_clips(row: dict[str, Any], media: list[_Member], settings: SceneData) -> dict[str, Any]:
    """A column may name a member, and a member a column, as 7.winner.png does."""
    columns = set(map(column_key, media_columns(settings)))
    by_name = {name: m.value for m in media for name in (m.name, m.name.partition(".")[2])}
    placed = {
        name: by_name[value.rpartition("/")[2]]
        for name, value in row.items()
        if column_key(name) in columns and isinstance(value, str)
        if value.rpartition("/")[2] in by_name
    }
    placed |= {name: m.value for m in media if (name := m.name.split(".")[1]) in columns}
    for kind in () if placed else ("image", "video"):
        values = [member.value for member in media if member.kind == kind]
        if values and (column := getattr(settings, f"{kind}_column")):
            placed[column] = values
    return row | placed


def _with_media(row: dict[str, Any], media: list[_Member], settings: DataSettings) -> Any:
    """Members go where the row names them; if it names none, into the media columns."""
    columns = {"image": settings.image_column, "video": settings.video_column}
    keys = _NAMING_KEYS | {column_key(name) for name in columns.values() if name}
    by_name = {name: m.value for m in media for name in (m.name, m.name.partition(".")[2])}

    def fill(value: Any, naming: bool = False) -> Any:
        if isinstance(value, dict):
            is_part = naming or value.get("type") in ("image", "video")
            wanted = keys | {"path", "url"} if is_part else keys
            return {key: fill(child, column_key(key) in wanted) for key, child in value.items()}
        if isinstance(value, list):
            return [fill(child, naming) for child in value]
        named = naming and isinstance(value, str)
        return by_name.get(value.rpartition("/")[2], value) if named else value

    if (filled := fill(row)) != row:
        return filled
    for kind, column in columns.items():
        if column and (values := [member.value for member in media if member.kind == kind]):
            row[column] = values
    return row
