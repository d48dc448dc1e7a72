from types import SimpleNamespace
from typing import get_protocol_members

import pytest

import distmarkov as dm
from distmarkov.markov import chapman_kolmogorov, implied_timescales
from distmarkov.markov.protocols import RefittableModel
from distmarkov.markov.validation.bootstrap import run_bootstrap
from tests.markov.factories import WELLS, make_low_rank_model, simulate_states


@pytest.mark.parametrize(
    "fit_model",
    [dm.fit_msm, lambda counts: dm.fit_latent(counts, 3, n_starts=1, n_samples=0)],
    ids=["msm", "latent"],
)
def test_validation_uses_only_protocol_members(fit_model):
    states = simulate_states(WELLS, 2_000, 10)
    model = fit_model(dm.count_transitions(states, 2))
    proxy = SimpleNamespace(**{name: getattr(model, name) for name in get_protocol_members(RefittableModel)})
    for validate_model in (
        lambda model: chapman_kolmogorov(model, states, n_lags=2, n_samples=20),
        lambda model: implied_timescales(states, [1, 2], n_samples=20, model=model),
        lambda model: run_bootstrap(model, 20, 0, 2, model.pcca(), None),
    ):
        assert validate_model(proxy).to_xarray().identical(validate_model(model).to_xarray())


def test_validation_rejects_chain_that_cannot_be_refitted():
    with pytest.raises(dm.DistmarkovError, match="found LowRankChain"):
        chapman_kolmogorov(make_low_rank_model(0, 6), simulate_states(WELLS, 100, 1))
