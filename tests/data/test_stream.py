import pytest

from cosmos_ray.data.stream import Stream
from tests.support import train


@pytest.mark.runs
def test_a_resumed_run_reads_no_row_that_it_has_trained_on(recipe, monkeypatch):
    encode, read = Stream.encode, []

    def noted(stream, rows, indices, ids):
        read.extend(ids)
        return encode(stream, rows, indices, ids)

    monkeypatch.setattr(Stream, "encode", noted)
    train(recipe, "rl.max_steps=1")
    first = len(read)
    train(recipe, "rl.max_steps=2")
    assert first and read == list(range(2 * first))
