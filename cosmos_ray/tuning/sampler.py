"""The next values to try, from Optuna. They follow from the seed and the trials so far."""

from typing import Any

import optuna
from optuna.trial import TrialState

from cosmos_ray.protocols.seeds import seed_for
from cosmos_ray.tuning.ledger import Ledger, Trial
from cosmos_ray.tuning.space import Dimension, Values

RANDOM_TRIALS = 6  # that must have ended before the draws follow their scores
MAX_DRAWS = 2000  # in vain, before the space counts as used up


def propose(space: dict[str, Dimension], ledger: Ledger, seed: int) -> Values | None:
    """None when all values have been tried: a second run of the same recipe would teach nothing."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = seed_for(seed, "tune", len(ledger.trials)) % 2**32
    # With `constant_liar`, it keeps away from the trials that are under way.
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=RANDOM_TRIALS, seed=seed, constant_liar=True
    )
    direction = "maximize" if ledger.higher_is_better else "minimize"
    study = optuna.create_study(sampler=sampler, direction=direction)
    distributions = {key: dimension.distribution for key, dimension in space.items()}

    def point_of(values: Values) -> dict[str, Any]:
        return {key: dimension.drawn(values[key]) for key, dimension in space.items()}

    tried = [point_of(trial.values) for trial in ledger.trials]
    for trial, point in zip(ledger.trials, tried, strict=True):
        if None not in point.values():  # the baseline may lie outside the space
            known = {"params": point, "distributions": distributions} | _outcome(trial)
            study.add_trial(optuna.trial.create_trial(**known))
    at_random = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    for attempt in range(MAX_DRAWS):
        drawn = (at_random if attempt else study).ask(distributions).params
        values = {key: dimension.text(drawn[key]) for key, dimension in space.items()}
        if point_of(values) not in tried:
            return values
    return None


def _outcome(trial: Trial) -> dict[str, Any]:
    if trial.state == "finished":
        return {"state": TrialState.COMPLETE, "value": trial.score}
    if trial.state == "unfinished":
        return {"state": TrialState.RUNNING}
    # Optuna would ignore a failure and draw there again. Pruned without a score, it ranks last.
    scores = trial.scores if trial.state == "stopped" else {}
    return {"state": TrialState.PRUNED, "intermediate_values": scores}
