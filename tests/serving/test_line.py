"""Both ends of a robot's line, on real sockets."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import uvloop

from cosmos_ray.protocols.frames import packed
from cosmos_ray.protocols.policy import Decision
from cosmos_ray.serving import line
from cosmos_ray.serving.messages import Done, Held, Refusal
from tests.services import program, without_a_network

FRAME = packed({"n": 7})


async def echo(act):
    return Done([Decision(np.array([act.sent[0]["n"], act.turn]))], "v", 0)


async def connected(ask=echo):
    lines, released = line.Lines(ask), asyncio.Queue()
    await lines.listen("127.0.0.1")

    async def events(hold):
        yield Held("v", None, lines.expect(hold.key, lambda: released.put_nowait(hold.key)))

    await (robot := line.Line(SimpleNamespace(events=events))).connect()
    return lines, robot, released


def test_a_line_that_was_reset_is_laid_again_and_each_hold_is_released():
    async def run():
        _, robot, released = await connected()
        assert (await robot.act(FRAME))["actions"].tolist() == [7, 1]
        robot._writer.transport.abort()
        first = await released.get()
        assert (await robot.act(FRAME))["actions"].tolist() == [7, 2]
        await robot.close()
        assert await released.get() != first

    uvloop.run(asyncio.wait_for(run(), 30))


def test_a_wrong_key_gets_nothing_and_an_unused_hold_is_released(monkeypatch):
    async def run():
        lines, robot, _ = await connected()
        monkeypatch.setattr(line, "_SILENCE_S", 1)
        unused = asyncio.Event()
        reader, writer = await asyncio.open_connection(*lines.expect("a" * 32, unused.set))
        writer.write(b"b" * 32)
        assert await reader.read() == b""
        await unused.wait()
        writer.close(), await robot.close()

    uvloop.run(asyncio.wait_for(run(), 30))


async def outlive_the_network(ip):
    async def slow_then_gone(act):
        if act.turn == 1:
            await asyncio.sleep(2 * line._SILENCE_S)
        else:
            subprocess.run([ip, "link", "set", "lo", "down"], check=True)
        return await echo(act)

    line._SILENCE_S = 2
    subprocess.run([ip, "link", "set", "lo", "up"], check=True)
    _, robot, released = await connected(slow_then_gone)
    assert (await robot.act(FRAME))["actions"].tolist() == [7, 1] and released.empty()
    with pytest.raises(Refusal, match="cannot be reached"):
        await robot.act(FRAME)
    await released.get()


@pytest.mark.slow
def test_both_ends_wait_for_a_slow_policy_but_not_for_a_silent_node():
    code = f"import uvloop, {__name__} as t; uvloop.run(t.outlive_the_network({program('ip')!r}))"
    subprocess.run([*without_a_network(), sys.executable, "-c", code], check=True, timeout=60)
