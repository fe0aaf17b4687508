"""Peak memory of reading 100,000 and 1,000,000 rows: `python -m tests.benchmarks.memory [KIND...]`.

Each figure comes from a fresh process that imports only the data layer. It checks and indexes the
rows, holds some out, and reads 1,000 steps of 64.
"""

import csv
import gzip
import io
import json
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

KINDS = ("jsonl", "jsonl.gz", "json", "csv", "parquet", "tar")
SIZES = (100_000, 1_000_000)
STEPS, ROWS_PER_STEP = 1000, 64


def rows(count):
    for n in range(count):
        question = f"A shop has {n} boxes of {n % 97} pencils each. How many pencils is that?"
        yield {"prompt": question, "completion": f"{n} times {n % 97} is {n * (n % 97)} pencils."}


def write(path, kind, count):
    if kind == "parquet":
        import pyarrow.parquet

        # One row group, the hardest case for a reader.
        table = pyarrow.Table.from_pylist(list(rows(count)))
        return pyarrow.parquet.write_table(table, path, row_group_size=count)
    if kind == "tar":
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
            for n, row in enumerate(rows(count)):
                data = json.dumps(row).encode()
                (info := tarfile.TarInfo(f"{n}.json")).size = len(data)
                tar.addfile(info, io.BytesIO(data))
                tar.members.clear()
        return None
    with (gzip.open if kind.endswith(".gz") else open)(path, "wt", newline="") as file:
        if kind == "csv":
            writer = csv.DictWriter(file, ["prompt", "completion"])
            writer.writeheader()
            writer.writerows(rows(count))
        elif kind == "json":  # on one line
            file.writelines(",["[n == 0] + json.dumps(row) for n, row in enumerate(rows(count)))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def measure(folder, kind, count):
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        write(path := Path(scratch) / f"rows.{kind}", kind, count)
        command = [sys.executable, "-m", "tests.benchmarks.memory", "--read", path]
        root = Path(__file__).parents[2]
        result = json.loads(subprocess.check_output(command, cwd=root))
    assert result["rows"] == count
    return result


def read(path):
    from types import SimpleNamespace

    from cosmos_ray.config.data import ReplyData
    from cosmos_ray.config.sections import ValidationSettings
    from cosmos_ray.data.dataset import load_dataset

    began, quiet = time.process_time(), SimpleNamespace(say=len, doing=len)
    settings, validation = ReplyData(path=str(path)), ValidationSettings(enabled=True)
    data = load_dataset(settings, validation, bool, path.with_name("spool"), quiet)
    seconds, order = time.process_time() - began, data.order(0)
    for step in range(STEPS):
        data.training.examples(order.indices(step * ROWS_PER_STEP, ROWS_PER_STEP))
    assert not {"torch", "ray", "transformers"} & sys.modules.keys()
    assert path.suffix == ".parquet" or "pyarrow" not in sys.modules
    # Unlike `ru_maxrss`, this starts afresh when a process is started from a larger one.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return {"mib": peak / 1024, "cpu_s": seconds, "rows": len(data.training) + len(data.validation)}


if __name__ == "__main__":
    if sys.argv[1:2] == ["--read"]:
        print(json.dumps(read(Path(sys.argv[2]))))
    else:
        for kind in sys.argv[1:] or KINDS:
            small, large = (measure(None, kind, count) for count in SIZES)
            print(
                f"{kind}: {small['mib']:.1f} MiB, then {large['mib']:.1f} MiB "
                f"({large['mib'] / small['mib']:.2f} times), loaded in "
                f"{small['cpu_s']:.1f} CPU s, then {large['cpu_s']:.1f}",
                flush=True,
            )
