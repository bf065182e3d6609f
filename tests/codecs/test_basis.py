import pytest
import torch
from support.caches import correlated_cache, rms_error

import kvcompress as kvc
from kvcompress.codecs.transform.basis import Basis

CPU = torch.device("cpu")


def orthogonal(size):
    return torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(0)))[0]


@pytest.mark.parametrize(
    "rows",
    [orthogonal(200), torch.eye(200), -torch.eye(200), torch.eye(200).roll(1, 1), -torch.eye(200).flip(0)],
    ids=["dense", "identity", "negated", "shifted", "reversed"],
)
@pytest.mark.parametrize("stored", [1, 100, 199])
def test_the_leading_rows_are_completed_to_an_orthogonal_basis(rows, stored):
    lengths = torch.linspace(0.5, 1, 200)[:, None]
    basis, signs = Basis.of(rows * lengths).leading(stored, CPU)
    whole = basis.rows(200, CPU)
    torch.testing.assert_close(whole[:stored], (rows * lengths)[:stored] * signs[:, None], atol=2e-3, rtol=0)
    whole[:stored] /= lengths[:stored]
    torch.testing.assert_close(whole @ whole.T, torch.eye(200), atol=0.05, rtol=0)
    torch.testing.assert_close(
        basis.duals(basis.rows(200, CPU)).T @ basis.rows(200, CPU), torch.eye(200), atol=1e-4, rtol=0
    )


def test_rounding_the_later_rows_does_not_disturb_a_token_that_is_mostly_in_the_first():
    exact = orthogonal(512)
    basis = Basis.of(exact)
    rows, token = basis.rows(256, CPU), torch.cat([torch.full((32,), 100.0), torch.ones(224)]) @ exact[:256]
    assert (token @ basis.duals(rows).T @ rows - token).norm() < 1e-3 * token.norm()


def test_a_profile_stores_only_what_its_presets_keep_and_still_serves_a_fine_step(profile):
    assert profile.tensors["groups.0.basis"].shape == (32, 56)
    cache = correlated_cache(300, torch.float32, start=1)
    data = kvc.compress(cache, "transform:step=0.004", profile=profile)
    assert len(data) < cache.nbytes / 3  # so it was not kept exactly
    assert rms_error(kvc.decompress(data, profile=profile), cache) < 0.002
