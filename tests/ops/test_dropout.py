import jax
import numpy as np

from jaxlm.ops import dropout


def test_masks_have_the_rate_and_are_independent():
    first, second = (np.asarray(dropout(np.ones((512, 512)), 0.25, jax.random.key(seed))) for seed in (0, 1))
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], rtol=1e-6)
    assert abs((first == 0).mean() - 0.25) < 0.004
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.008  # four standard errors


def test_added_rows_leave_the_mask_alone():
    key = jax.random.key(0)
    np.testing.assert_array_equal(dropout(np.ones((3, 9)), 0.5, key), dropout(np.ones((4, 9)), 0.5, key)[:3])
