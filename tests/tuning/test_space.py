import pytest
from optuna.distributions import FloatDistribution, IntDistribution

from cosmos_ray.errors import UserError
from cosmos_ray.tuning.ledger import Ledger, Trial
from cosmos_ray.tuning.sampler import propose
from cosmos_ray.tuning.space import split


def drawn_from(overrides, count, outcome, seed=0):
    """The values of `count` trials, each ended by `outcome` before the next is drawn."""
    _, space = split(overrides)
    ledger = Ledger(metric="loss", higher_is_better=False, space={}, settings={})
    while len(ledger.trials) < count and (values := propose(space, ledger, seed)):
        ledger.trials.append(Trial(number=len(ledger.trials), values=values, **outcome(values)))
    return [trial.values for trial in ledger.trials]


def test_sweeps_are_told_from_fixed_values():
    fixed = ["a=1e-4", "b=[1,2]", "c='x, y'", "d=Be brief (really)!", "e={k: 1, l: 2}", "f="]
    sweeps = ["g=tag(log,interval(1e-6,1e-3))", "h=range(0,50,10)", "i=range(0.1,0.4,0.1)"]
    sweeps += ["+j=tag(log,int(interval(4,64)))", "k=null,1e-5,word,'a, b',[0.9,0.99],{x:'y'},word"]
    plain, space = split(fixed + sweeps)
    assert plain == fixed
    assert [space[key].distribution for key in "ghij"] == [
        FloatDistribution(1e-6, 1e-3, log=True),
        IntDistribution(0, 40, step=10),
        FloatDistribution(0.1, 0.3, step=0.1),
        IntDistribution(4, 64, log=True),
    ]
    assert space["k"].options == ("null", "1e-05", "word", '"a, b"', "[0.9, 0.99]", '{"x": "y"}')


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["a=1"], "nothing to search"),
        (["a=1,2", "a=3,4"], "a is searched twice"),
        (["a=interval(1,"], r"a=interval\(1,: .* Write a,b,c"),
        (["a=interval(2,1)"], "from the lower end up"),
        (["a=interval(0,inf)"], "all finite"),
        (["a=range(0,5,0)"], "step must be above 0"),
        (["a=tag(log,interval(0,1))"], "log needs values above 0"),
        (["a=tag(lg,interval(1,2))"], "the only tag is log"),
    ],
)
def test_a_wrong_space_is_explained(overrides, reason):
    with pytest.raises(UserError, match=reason):
        split(overrides)


def test_drawn_numbers_are_short_but_keep_a_narrow_range_apart():
    _, space = split(["a=tag(log,interval(1e-6,1e-2))", "b=interval(0.99,0.9999)"])
    assert (space["a"].text(3.14159e-5), space["b"].text(0.9987654)) == ("3.14e-05", "0.99877")


def test_a_small_space_is_tried_once_and_the_seed_gives_the_order(monkeypatch):
    monkeypatch.setattr("cosmos_ray.tuning.sampler.MAX_DRAWS", 60)
    first, again, other = (
        drawn_from(["a=x,y", "b=range(1,3)"], 9, lambda _: {}, seed) for seed in (0, 0, 1)
    )
    assert sorted("".join(values.values()) for values in first) == ["x1", "x2", "y1", "y2"]
    assert first == again != other


@pytest.mark.slow
def test_draws_move_to_good_values_and_away_from_failures():
    def outcome(values):
        if (x := float(values["x"])) > 0.5:
            return {"state": "failed"}
        return {"state": "finished", "scores": {1: abs(x - 0.2)}}

    late = [float(values["x"]) for values in drawn_from(["x=interval(0,1)"], 40, outcome)[10:]]
    assert sum(x > 0.5 for x in late) < 8  # at random, 15
    assert sum(abs(x - 0.2) < 0.1 for x in late) > 12  # at random, 6
