import jax
import numpy as np
import pytest

from t5x_lite.kernels.matmul import matmul


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("batch", "inner", "outer"), [((), 3, 5), ((2,), 5, 3)])
def test_the_product_and_both_gradients_equal_numpys(transposed, batch, inner, outer):
    rng = np.random.default_rng(0)
    shapes = (4, inner), (inner, outer), (4, outer)
    left, right, d_out = (rng.normal(size=(*batch, *shape)).astype(np.float32) for shape in shapes)

    def given(matrix):
        return matrix.swapaxes(-1, -2) if transposed else matrix

    @jax.jit
    def run(left, right):
        out, backward = jax.vjp(lambda *operands: matmul(*operands, transposed=transposed), left, right)
        return out, *backward(d_out)

    expected = left @ right, d_out @ right.swapaxes(-1, -2), given(left.swapaxes(-1, -2) @ d_out)
    for ours, theirs in zip(run(left, given(right)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert "optimization_barrier" in run.lower(left, given(right)).as_text()
