import subprocess
import sys

import pytest

from cosmos_ray.cluster.layout import Demand, by_node, lay_out, shortfall
from cosmos_ray.errors import UserError

GPU_RUN = [
    Demand("trainer", 4, 2, True),
    Demand("rollout", 4, 1, True),
    Demand("reward", 1, 1, False),
]


def test_rank_i_of_every_gpu_role_shares_card_i():
    layout = lay_out(GPU_RUN)
    assert layout.bundles == [{"GPU": 1, "CPU": 3}] * 4 + [{"CPU": 1}]
    for role in ("trainer", "rollout"):
        assert [(slot.bundle, slot.gpus) for slot in layout.slots[role]] == [
            (n, 0.5) for n in range(4)
        ]
    assert shortfall(layout, [{"GPU": 2, "CPU": 7}] * 2) is None


def test_separate_engines_have_cards_of_their_own_and_a_split_one_stays_on_a_node():
    layout = lay_out([GPU_RUN[0], Demand("rollout", 6, 1, True, separate=True, together=2)])
    assert layout.bundles == [{"GPU": 1, "CPU": 2}] * 4 + [{"GPU": 2, "CPU": 2}] * 3
    assert {slot.gpus for slots in layout.slots.values() for slot in slots} == {1}
    assert [slot.bundle for slot in layout.slots["rollout"]] == [4, 4, 5, 5, 6, 6]
    assert "each on a GPU of its own" in layout.describe()[1]
    assert "or rollout.workers" in shortfall(layout, [{"GPU": 8, "CPU": 64}])


def test_gpu_roles_need_equal_counts():
    with pytest.raises(UserError, match=r"trainer.workers=4, rollout.workers=2"):
        lay_out([GPU_RUN[0], Demand("rollout", 2, 1, True)])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([{"GPU": 1, "CPU": 64}], "short of 3 GPU"),
        ([{"GPU": 4, "CPU": 12}], "short of 1 CPU"),
        ([{"GPU": 4, "CPU": 7}, {"CPU": 64}], "short of 2 places with 1 GPU and 3 CPU"),
    ],
)
def test_pitfall_27_the_shortfall_is_named(nodes, message):
    assert message in shortfall(lay_out(GPU_RUN), nodes)


@pytest.mark.runs
def test_pitfall_28_importing_the_package_leaves_cuda_untouched():
    script = """
import importlib, pkgutil, sys, torch, cosmos_ray
def started(*_): sys.exit("CUDA was started")
torch.cuda._lazy_init = torch.cuda.init = started
importlib.import_module("cosmos_ray.simulators.libero.loading").load()  # as its modules require
names = [m.name for m in pkgutil.walk_packages(cosmos_ray.__path__, "cosmos_ray.")]
print(len([importlib.import_module(name) for name in names if "__main__" not in name]))
assert not torch.cuda.is_initialized() and "vllm" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and int(done.stdout) > 50, done.stderr


def test_ranks_are_numbered_node_by_node_and_alike_in_roles_that_share_cards():
    layout = lay_out([Demand("trainer", 4, 0.2, True), Demand("rollout", 4, 0.1, True)])
    for slots in layout.slots.values():
        assert [slot.bundle for slot in by_node(slots, dict(enumerate("baba")))] == [0, 2, 1, 3]
