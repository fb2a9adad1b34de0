"""Every rule against a solver or a closed form, on seeded random losses and sizes."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
from scipy import stats

import fedrobust as fr

USERS = 7
EXACT = {"solver": cp.CLARABEL, "tol_gap_abs": 1e-13, "tol_gap_rel": 1e-13, "tol_feas": 1e-13}
pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


@pytest.fixture(params=itertools.product(range(4), ("size", "equal")), ids=str)
def case(request):
    """A cohort, its weighting and its base weights. Odd seeds have tied losses."""
    seed, weighting = request.param
    random = np.random.default_rng(seed)
    losses, sizes = random.gamma(2, 0.5, USERS), random.integers(5, 300, USERS)
    losses = (2 * losses).round() / 2 + 0.5 if seed % 2 else losses
    base = sizes / sizes.sum() if weighting == "size" else np.full(USERS, 1 / USERS)
    return fr.Cohort(np.arange(USERS), sizes, losses, round=1, lr=0.3), weighting, base


def worst_mixture(losses, penalty=lambda p: 0, limits=lambda p: []):
    p = cp.Variable(USERS, nonneg=True)
    cp.Problem(cp.Maximize(p @ losses - penalty(p)), [cp.sum(p) == 1, *limits(p)]).solve(**EXACT)
    return p.value


def chi_square(p, base):
    return cp.sum_squares(cp.multiply(p - base, base**-0.5)) / 2


SPECTRA = {
    fr.Superquantile: (0.3, lambda share: np.minimum(share / 0.3, 1)),
    fr.Extremile: (2.5, lambda share: 1 - np.clip(1 - share, 0, 1) ** 2.5),
    fr.ExponentialSpectral: (3.0, lambda share: (np.exp(3) - np.exp(3 - 3 * share)) / np.expm1(3)),
}


@pytest.mark.parametrize("smoothing", [0, 0.05, 0.7])
@pytest.mark.parametrize("rule", SPECTRA)
def test_spectral_rules_solve_their_program_over_all_subsets(case, rule, smoothing):
    (cohort, weighting, base), (parameter, cap) = case, SPECTRA[rule]
    subsets = np.array(list(itertools.product((0, 1), repeat=USERS)))[1:-1]
    best = worst_mixture(
        cohort.losses,
        lambda p: smoothing * chi_square(p, base),
        lambda p: [subsets @ p <= cap(subsets @ base)],
    )
    weights = rule(parameter, weighting=weighting, smoothing=smoothing).weights(cohort)
    assert weights.sum() == pytest.approx(1)
    assert (subsets @ weights <= cap(subsets @ base) + 1e-9).all()
    assert weights @ cohort.losses == pytest.approx(best @ cohort.losses, abs=1e-6)
    if smoothing or len(set(cohort.losses)) == USERS:
        assert weights == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize("theta", [0.1, 3 / 7, 0.5, 1])
def test_the_filter_keeps_everyone_from_the_weighted_quantile_up(case, theta):
    cohort, weighting, base = case
    reached = [it for it in cohort.losses if base[cohort.losses <= it].sum() >= 1 - theta - 1e-9]
    kept = base * (cohort.losses >= min(reached))
    weights = fr.Superquantile(theta, weighting, "filter").weights(cohort)
    assert weights == pytest.approx(kept / kept.sum(), abs=1e-12)


@pytest.mark.parametrize("penalty", [0.05, 1.0])
def test_the_chi_square_penalty_and_the_limit_of_minmax(case, penalty):
    cohort, weighting, base = case
    best = worst_mixture(cohort.losses, lambda p: penalty * chi_square(p, base))
    assert fr.ChiSquarePenalty(penalty, weighting).weights(cohort) == pytest.approx(best, abs=1e-6)
    converged = fr.MinMax(penalty, steps=60, weighting=weighting).weights(cohort)
    assert converged == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize("radius", [1e-3, 0.3, 1.0, 500])
def test_the_chi_square_ball(case, radius):
    cohort, weighting, base = case
    best = worst_mixture(cohort.losses, limits=lambda p: [chi_square(p, base) <= radius])
    weights = fr.ChiSquareBall(radius, weighting).weights(cohort)
    assert chi_square(weights, base).value <= radius + 1e-9
    assert weights @ cohort.losses == pytest.approx(best @ cohort.losses, abs=1e-6)
    # On the support that the solver found, the optimum has a closed form.
    support = base * (best > 1e-5)
    mean = np.average(cohort.losses, weights=support)
    if (variance := np.average((cohort.losses - mean) ** 2, weights=support)) > 1e-12:
        slope = np.sqrt((support.sum() * (1 + 2 * radius) - 1) / variance)
        exact = support / support.sum() * (1 + slope * (cohort.losses - mean))
        assert weights == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize("tilt", [0.5, 4])
def test_tilting_solves_the_kl_penalised_program(case, tilt):
    cohort, weighting, base = case
    best = worst_mixture(cohort.losses, lambda p: cp.sum(cp.rel_entr(p, base)) / tilt)
    assert fr.Tilted(tilt, weighting).weights(cohort) == pytest.approx(best, abs=1e-6)


def test_afl_follows_projected_ascent(case):
    (cohort, weighting, base), expected = case, case[2]
    rule = fr.AFL(0.7, weighting)
    for _ in range(4):
        assert rule.weights(cohort) == pytest.approx(expected, abs=1e-6)
        target = expected + 0.7 * base * cohort.losses
        expected = worst_mixture(
            np.zeros(USERS), lambda p, t=target: chi_square(p - t + base, base)
        )


@pytest.mark.parametrize("q", [0, 0.5, 5])
def test_qfedavg_takes_the_step_of_its_paper(case, q):
    cohort, weighting, base = case
    updates = np.random.default_rng(0).normal(size=(USERS, 4))
    numerator = denominator = 0
    for share, loss, update in zip(base, cohort.losses + 1e-10, updates, strict=True):
        gradient = -update / cohort.lr
        numerator += share * loss**q * gradient
        denominator += share * (q * loss ** (q - 1) * gradient @ gradient + loss**q / cohort.lr)
    rule = fr.QFedAvg(q, weighting)
    step = rule.combine(updates, rule.weights(cohort), cohort)
    assert step == pytest.approx(-numerator / denominator, abs=1e-9)


@pytest.mark.parametrize("users", [1, 2, 7, 10, 30])
def test_median_and_trimmed_mean_match_numpy_and_scipy(users):
    random = np.random.default_rng(users)
    updates = random.normal(size=(users, 5000)).round(1).astype(np.float32)
    updates[0] *= 1e30 if users > 2 else 1
    cohort = fr.Cohort(range(users), random.integers(1, 5, users), [], round=1)

    def combined(rule):
        return rule.combine(updates, rule.weights(cohort), cohort)

    np.testing.assert_allclose(combined(fr.Median()), np.median(updates, axis=0), atol=1e-6)
    wanted = stats.trim_mean(updates, 0.2)
    np.testing.assert_allclose(combined(fr.TrimmedMean(trim=0.2)), wanted, atol=1e-6)

    # A user of size n counts as n users.
    copies = np.sort(np.repeat(updates, users * cohort.sizes, axis=0), axis=0)
    np.testing.assert_allclose(combined(fr.Median("size")), np.median(copies, axis=0), atol=1e-6)
    cut = int(0.4 * users) * cohort.sizes.sum()
    wanted = copies[cut : len(copies) - cut].mean(axis=0, dtype=float)
    np.testing.assert_allclose(combined(fr.TrimmedMean("size", 0.4)), wanted, atol=1e-6, rtol=1e-5)
