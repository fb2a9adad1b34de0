"""Outliers, groups and samplers, against closed forms and solvers."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import fedrobust as fr
from fedrobust.aggregators import sampling
from fedrobust.aggregators.base import LossRule
from fedrobust.aggregators.registry import AGGREGATORS
from tests.support.data import random_federation
from tests.support.runs import flat, quietly

pytestmark = pytest.mark.usefixtures("no_kernels")

LOSS_RULES = {
    name: rule for name, rule in AGGREGATORS.items() if isinstance(rule, type) and rule.needs_losses
}


@pytest.mark.parametrize("name", LOSS_RULES)
@pytest.mark.parametrize("outliers", ["auto", 0.25])
def test_every_rule_that_follows_the_loss_weighs_the_rest_as_if_outliers_were_absent(
    name, outliers
):
    random = np.random.default_rng(0)
    losses, sizes = np.r_[random.normal(1, 0.1, 9), 1.9, 3, 50], random.integers(1, 99, 12)
    limit = np.median(losses) + 4 * stats.median_abs_deviation(losses, scale="normal")
    assert (losses > limit).sum() == 3
    guarded, plain = LOSS_RULES[name](outliers=outliers), LOSS_RULES[name]()
    assert isinstance(guarded, LossRule)
    cohort = fr.Cohort(np.arange(12), sizes, losses, round=1)
    for rule in (guarded, plain):
        rule.setup(fr.Population(cohort.users, sizes))
    assert guarded.weights(cohort) == pytest.approx(
        [*plain.weights(cohort.select(slice(9))), 0, 0, 0]
    )
    fr.check_aggregator(LOSS_RULES[name](outliers=outliers))


def lines(slopes, sizes):
    """Users who each want another slope. The test rows repeat the training rows."""
    users = np.arange(len(slopes)).repeat(sizes)
    x = np.resize([1.0, -0.5, 1.5], len(users))
    x, users = np.tile(x, 2), np.tile(users, 2)
    return x, x * np.array(slopes)[users], users, np.repeat(["train", "test"], len(x) // 2)


def slope_found(rule, x, y, users, sides, groups=None, **settings):
    data = fr.Federation.from_arrays(x[:, None], y, users, split=sides, user_groups=groups)
    torch.manual_seed(0)
    settings = {"split": "given", "lr": 0.1, "average_last": 0.5} | settings
    result = quietly(data, nn.Linear(1, 1, bias=False), rule, **settings)
    return flat(result.model).item(), result


def min_max_slope(x, y, users, groups):
    slope = cp.Variable()
    losses = [cp.mean(cp.square(x[users == it] * slope - y[users == it])) for it in range(4)]
    means = [sum(losses[it] for it in members) / len(members) for members in groups]
    cp.Problem(cp.Minimize(cp.maximum(*means))).solve()
    return slope.value


@pytest.mark.parametrize("groups", [[[0], [1], [2], [3]], [[0, 1, 2], [3]]])
def test_group_dro_reaches_a_solvers_min_max_solution(groups):
    x, y, users, sides = lines([0.1, 0.4, 0.3, 2.1], [3, 9, 6, 3])
    names = np.repeat(range(len(groups)), list(map(len, groups)))[users]
    found, result = slope_found("group-dro:step_size=0.2", x, y, users, sides, names, rounds=200)
    assert found == pytest.approx(min_max_slope(x, y, users, groups), abs=0.01)
    tested = result.users["split"] == "test"
    errors, theirs = result.users["error"][tested], result.users["group"][tested]
    means = {name: errors[theirs == name].mean() for name in theirs}
    assert {k: it["error"]["mean"] for k, it in result.summary["groups"].items()} == pytest.approx(
        means
    )
    assert result.summary["worst_group"]["name"] == max(means, key=means.get)


def test_drfa_comes_near_the_min_max_solution_where_equal_weights_do_not():
    work = lines([0.1, 0.4, 0.3, 2.1], [3, 9, 6, 3])
    wanted = min_max_slope(*work[:3], [[0], [1], [2], [3]])
    settings = {"rounds": 400, "users_per_round": 2, "lr": 0.05}
    assert slope_found("drfa", *work, **settings)[0] == pytest.approx(wanted, abs=0.1)
    assert slope_found("fedavg:weighting=equal", *work, **settings)[0] < wanted - 0.3


def draws(sampler, sizes, size, count, losses=None):
    population, random = (
        fr.Population(np.arange(len(sizes)), np.array(sizes)),
        np.random.default_rng(0),
    )
    return [sampler.sample(fr.Draw(population, size, it, random, losses)) for it in range(count)]


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=12), st.data())
def test_chances_add_up_to_the_cohort_and_follow_the_sizes_below_1(sizes, data):
    cohort, sizes = data.draw(st.integers(1, len(sizes))), np.array(sizes)
    chances = sampling.inclusion_chances(sizes, cohort)
    assert chances.sum() == pytest.approx(cohort)
    assert chances == pytest.approx((sizes * (chances / sizes).max()).clip(max=1))


def test_sampling_by_size_has_those_chances_and_unbiased_weights():
    sizes = np.array([1, 2, 3, 4, 40])
    samples = draws(sampling.BySize(), sizes, 3, 3000)
    users = np.concatenate([it.users for it in samples])
    assert np.bincount(users) / 3000 == pytest.approx([0.2, 0.4, 0.6, 0.8, 1], abs=0.03)
    factors = np.concatenate([it.factors for it in samples])
    assert np.bincount(users, factors) / 3000 == pytest.approx(1, abs=0.1)


def test_poisson_users_join_independently():
    samples = draws(sampling.Poisson(), [1] * 10, 3, 3000)
    shares = np.bincount(list(map(len, samples)), minlength=11) / 3000
    assert shares == pytest.approx(stats.binom.pmf(range(11), 10, 0.3), abs=0.03)


def test_power_of_choice_keeps_the_candidates_with_the_highest_losses():
    asked = []

    def losses(users):
        asked.append(users)
        return np.where(users == 9, np.nan, users)

    for index, sample in enumerate(draws(sampling.PowerOfChoice(3), [1] * 10, 2, 20, losses)):
        assert len(asked[index]) == 6
        assert sorted(sample.users) == sorted(set(asked[index]) - {9})[-2:]


def test_a_rule_gets_groups_a_seeded_generator_and_shares_that_allow_for_the_sampler():
    data, seen = random_federation([4, 8, 12, 16, 20] * 2), []
    users = data.users.repeat(data.sizes)
    data = fr.Federation.from_arrays(data.features, data.labels, users, user_groups=users % 2)

    class Watching(fr.Aggregator):
        def weights(self, cohort):
            assert cohort.groups.tolist() == [str(it % 2) for it in cohort.users]
            assert cohort.shares("size") == pytest.approx([0.5, 0.5])
            seen.append(cohort.rng.random())
            return cohort.shares()

    for _ in range(2):
        quietly(data, "linear", Watching(), sampler="size", users_per_round=2, split="within")
    assert seen[:3] == seen[3:]
    assert len(set(seen)) == 3


class Repeating(fr.Sampler):
    def sample(self, draw):
        return [0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregator": "minmax:outliers=yes"}, "outliers must be auto"),
        ({"aggregator": "group-dro"}, "needs users' groups"),
        ({"aggregator": "median", "combine": "median"}, "its own way"),
        ({"combine": "krum"}, "unknown robust mean"),
        ({"sampler": "big"}, "unknown sampler"),
        ({"sampler": Repeating()}, "different positions"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(fr.InputError, match=message):
        quietly(random_federation([5] * 8), **options)


def test_a_table_names_each_users_group():
    table = {
        "site": list("aabbcc"),
        "area": list("nnssnn"),
        "x": [1.5, 2, 3, 4, 5, 7],
        "y": [0, 1] * 3,
    }
    columns = {"user_column": "site", "target": "y", "group_column": "area"}
    data = fr.load(table, **columns)
    assert (data.user_groups.tolist(), data.example_shape) == (["n", "s", "n"], (1,))
    assert data.select(np.array([1, 2])).user_groups.tolist() == ["s", "n"]
    with pytest.raises(fr.InputError, match="user b is in groups 's' and 'n'"):
        fr.load(table | {"area": list("nnsnnn")}, **columns)
