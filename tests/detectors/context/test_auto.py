"""What `auto` adds to `context`: rows and groups that are far from the others."""

import numpy as np
import pytest

from ptreedb.detectors.auto import AutoModel
from ptreedb.detectors.far_rows import PointSets
from tests.detectors.context.tables import rank_frame


@pytest.mark.parametrize("cap", [np.inf, 0.8])
@pytest.mark.parametrize("query_count", [1, 63, 64, 65])
def test_find_nearest_matches_brute_force(cap, query_count):
    random = np.random.default_rng(0)
    pool, weights = random.normal(size=(5, 90)).astype(np.float32), random.uniform(0.5, 2, 5)
    members = random.permutation(90).reshape(6, 15)
    positions = np.where(random.random(query_count) < 0.5, random.integers(90, size=query_count), -1)
    queries = np.where(positions >= 0, pool[:, positions], random.normal(size=(5, query_count)))
    sets = PointSets.from_pool(pool, members, weights, np.full(5, cap))
    distances, nearest = sets.find_nearest(queries.astype(np.float32, order="C"), positions)

    differences = np.minimum(np.abs(queries.T[:, None] - pool.T) * weights, cap)
    expected = np.where(positions[:, None] == np.arange(90), np.inf, np.linalg.norm(differences, axis=2))
    minima = expected[:, members].min(axis=2)
    # The pool row's index replaces 11 of the 23 fraction bits of a squared distance.
    np.testing.assert_allclose(distances, minima.mean(axis=1), rtol=2.0**-13 + 1e-5)
    np.testing.assert_allclose(np.take_along_axis(expected, nearest.T, axis=1), minima, rtol=1e-5)


def test_row_that_is_far_in_no_single_cell_is_flagged():
    values = np.random.default_rng(0).normal(size=(3000, 20))
    values[8] = 3.5 * np.sign(values[8])
    assert not rank_frame(values).flagged
    ranking = rank_frame(values, AutoModel)
    assert ranking.flagged == {8}
    assert "the nearest rows have" in ranking.reasons[0]


def test_remote_cluster_leads_the_ranking():
    values = np.random.default_rng(0).normal(size=(2000, 8))
    values[:80] += 5
    assert len(set(rank_frame(values, AutoModel).order[:80]) & set(range(80))) >= 76


@pytest.mark.parametrize("scale", ["auto", "standard", "robust", "minmax", "none"])
def test_only_scale_none_depends_on_units(scale):
    values = np.random.default_rng(0).normal(size=(200, 4)).round(3)
    rankings = [rank_frame(values * [1, 1, 1, factor], AutoModel, scale=scale, k=5) for factor in (1, 1024)]
    correlation = np.corrcoef([np.log(ranking.p_values) for ranking in rankings])[0, 1]
    assert (correlation > 0.999) == (scale != "none")
