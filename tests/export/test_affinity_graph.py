import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import op_alone, relative_l2
from trifuse.export.affinity.graph import concat_affinity
from trifuse.plugins import CONCAT_AFFINITY

fused = op_alone(CONCAT_AFFINITY, concat_affinity)


def by_definition(a, b, g, divisor):
    a, b, g = (each.astype(np.float32).astype(np.float64) for each in (a, b, g))
    return np.maximum(a[:, :, None] + b[:, None, :], 0) @ g / divisor


def operands(batch, queries, keys, channels, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) for shape in ((batch, queries), (batch, keys), (batch, keys, channels))]


@given(
    st.integers(1, 3),
    st.integers(1, 40),
    st.integers(1, 70),
    st.integers(1, 5),
    st.booleans(),
    st.integers(0, 99),
)
def test_equals_the_definition_at_any_size_and_with_ties(batch, queries, keys, channels, ties, seed):
    a, b, g = operands(batch, queries, keys, channels, seed)
    if ties:
        a, b = a.round(), b.round()
    np.testing.assert_allclose(fused(a, b, g, keys)[0], by_definition(a, b, g, keys), atol=2e-6)


@pytest.mark.parametrize("keys", [1, 2, 1023, 1024, 1025, 65_537])
def test_the_search_reaches_the_last_key(keys):
    b = -np.arange(keys, dtype=np.float64)[None]
    g = np.zeros((1, keys, 1))
    g[0, -1] = 1
    assert fused([[keys - 0.5, keys - 1.5]], b, g, 1)[0].ravel().tolist() == [0.5, 0]


def test_large_terms_of_opposite_sign_lose_no_precision():
    a, b, g = operands(1, 200, 3000, 8)
    a, b = a + 10_000, b - 10_000
    assert relative_l2(fused(a, b, g, 3000)[0], by_definition(a, b, g, 3000)) < 1e-5


def test_a_query_that_sees_no_key_gets_exactly_zero():
    a, b, g = operands(2, 9, 17, 3)
    assert not fused(a - 100, b, g, 17)[0].any()


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_key_that_is_not_finite_spoils_its_own_sample_visibly(poison):
    a, b, g = operands(2, 9, 50, 3)
    expected = by_definition(a, b, g, 50)
    b[0, 20] = poison
    y = fused(a, b, g, 50)[0]
    assert np.isnan(y[0]).all()
    assert relative_l2(y[1], expected[1]) < 1e-6
