"""The reader for each kind of file, Parquet's among them, and the user's own functions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cosmos_ray.config.clips import SceneData
from cosmos_ray.config.data import DataSettings
from cosmos_ray.data.captioned import read_captioned, read_prompts
from cosmos_ray.data.columns import Names, Records, layout_columns
from cosmos_ray.data.csv_files import read_csv
from cosmos_ray.data.json_files import read_json, read_jsonl
from cosmos_ray.data.references import media_kind
from cosmos_ray.data.shards import read_shard
from cosmos_ray.errors import UserError
from cosmos_ray.plugins import describe_failure, load_object
from cosmos_ray.protocols.batch import column_key
from cosmos_ray.storage import Place
from cosmos_ray.storage.copies import mirror
from cosmos_ray.storage.text import HEAD_BYTES, disguise_of, suffix_of

PARQUET_BATCH_BYTES = 2**22


def read_records(path: Place, settings: DataSettings) -> Records:
    reader = _read_by_plugin if settings.reader else _reader_of(path, settings)
    if reader is None:
        raise UserError(
            f"{path}: unknown kind of data file; the kinds are {', '.join(READERS)}. Convert it, "
            "or set data.reader."
        )
    records = reader(path, settings)
    try:
        yield from _transformed(records, settings.transform) if settings.transform else records
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error}") from None


def _reader_of(path: Place, settings: DataSettings) -> Callable[[Place, Any], Records] | None:
    if isinstance(settings, SceneData):
        if media_kind(path.name) or path.is_dir():
            return read_captioned
        if suffix_of(path) == ".txt" and not settings.clips:
            return read_prompts
    return READERS.get(suffix_of(path))


def _read_by_plugin(path: Place, settings: DataSettings) -> Records:
    read, number = load_object(str(settings.reader), "data.reader"), 1
    try:
        for row in read(mirror(path.parent, [path.name]) / path.name):
            yield f"{path}, row {number}", row
            number += 1
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{path}, row {number}: data.reader failed: {describe_failure(error)}. If "
            f"{settings.reader} is not meant for this file, set data.reader=null."
        ) from error


def _transformed(records: Records, reference: str) -> Records:
    transform = load_object(reference, "data.transform")
    for origin, row in records:
        try:
            changed = transform(row)
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{origin}: data.transform failed: {describe_failure(error)}"
            ) from error
        if isinstance(changed, dict):
            yield origin, changed
        elif changed is not None:
            raise UserError(
                f"{origin}: data.transform must return a dict or None, not {changed!r:.80}."
            )


def _read_parquet(path: Place, settings: DataSettings) -> Records:
    import pyarrow
    import pyarrow.parquet

    chats = layout_columns(settings) | {"tools"}
    if settings.replies == 1:
        chats |= set(map(column_key, Names(settings).response))
    try:
        # Buffered like this, a row group is never in memory whole.
        with (
            pyarrow.OSFile(str(path)) if isinstance(path, Path) else path.open("rb") as raw,
            pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file,
        ):
            names = [name for name in file.schema_arrow.names if column_key(name) in chats]
            size = PARQUET_BATCH_BYTES * file.metadata.num_rows // path.stat().st_size
            batches = file.iter_batches(min(max(size, 1), 1024), use_threads=False)
            for number, row in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
                yield f"{path}, row {number}", row | {n: _without_nulls(row[n]) for n in names}
    except (pyarrow.ArrowException, UnicodeError) as error:
        with path.open("rb") as raw:
            cause = f"it is {what}." if (what := disguise_of(raw.read(HEAD_BYTES))) else error
        raise UserError(f"{path}: not valid Parquet: {cause}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every struct of a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(child) for key, child in value.items() if child is not None}
    return [_without_nulls(child) for child in value] if isinstance(value, list) else value


READERS: dict[str, Callable[[Place, DataSettings], Records]] = {
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": _read_parquet,
    ".tar": read_shard,
}
