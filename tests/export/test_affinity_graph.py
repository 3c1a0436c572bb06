import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import op_alone, relative_l2
from trifuse.export.affinity.graph import concat_affinity, concat_affinity_sorted_by, dot_affinity
from trifuse.export.affinity.sorting import by_network, by_topk
from trifuse.plugins import CONCAT_AFFINITY, DOT_AFFINITY

BODIES = {
    "portable": op_alone(CONCAT_AFFINITY, concat_affinity),
    "topk": op_alone(CONCAT_AFFINITY, concat_affinity_sorted_by(by_topk)),
    "network": op_alone(CONCAT_AFFINITY, concat_affinity_sorted_by(by_network)),
}
every_body = pytest.mark.parametrize("fused", BODIES.values(), ids=BODIES)


def by_definition(a, b, g, divisor):
    a, b, g = (each.astype(np.float32).astype(np.float64) for each in (a, b, g))
    return np.maximum(a[:, :, None] + b[:, None, :], 0) @ g / divisor


def operands(batch, queries, keys, channels, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) for shape in ((batch, queries), (batch, keys), (batch, keys, channels))]


@every_body
@given(
    st.integers(1, 3),
    st.integers(1, 40),
    st.integers(1, 70),
    st.integers(1, 5),
    st.booleans(),
    st.integers(0, 99),
)
def test_equals_the_definition_at_any_size_and_with_ties(fused, batch, queries, keys, channels, ties, seed):
    a, b, g = operands(batch, queries, keys, channels, seed)
    if ties:
        a, b = a.round(), b.round()
    np.testing.assert_allclose(fused(a, b, g, keys)[0], by_definition(a, b, g, keys), atol=2e-6)


@every_body
@pytest.mark.parametrize("keys", [1, 2, 1023, 1024, 1025, 65_537])
def test_the_search_reaches_the_last_key(fused, keys):
    b = -np.arange(keys, dtype=np.float64)[None]
    g = np.zeros((1, keys, 1))
    g[0, -1] = 1
    assert fused([[keys - 0.5, keys - 1.5]], b, g, 1)[0].ravel().tolist() == [0.5, 0]


@every_body
def test_large_terms_of_opposite_sign_lose_no_precision(fused):
    a, b, g = operands(2, 500, 3000, 8)
    a, b = a + 10_000, b - 10_000
    assert relative_l2(fused(a, b, g, 3000)[0], by_definition(a, b, g, 3000)) < 1e-5


@every_body
def test_a_query_that_sees_no_key_gets_exactly_zero(fused):
    a, b, g = operands(2, 9, 17, 3)
    assert not fused(a - 100, b, g, 17)[0].any()


@every_body
@pytest.mark.parametrize("side", [0, 1], ids=["query", "key"])
@pytest.mark.parametrize("length", [50, 500])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_term_that_is_not_finite_gives_the_right_number_or_none(fused, side, length, poison):
    arrays = operands(2, length, length, 3)
    arrays[side][0, 20] = poison
    with np.errstate(invalid="ignore"):
        expected = by_definition(*arrays, length)
    y = fused(*arrays, length)[0]
    finite = np.isfinite(y)
    assert finite[1].all()
    np.testing.assert_allclose(y[finite], expected[finite], atol=2e-6)


@pytest.mark.parametrize("length", [3, 300], ids=["plain", "regrouped"])
def test_dot_product_equals_its_definition(length):
    theta, phi, g = (np.random.default_rng(width).normal(size=(2, length, 8)) for width in range(3))
    y = op_alone(DOT_AFFINITY, dot_affinity)(theta, phi, g, 7)[0]
    assert relative_l2(y, theta @ phi.swapaxes(1, 2) @ g / 7) < 1e-6
