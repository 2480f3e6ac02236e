"""What every rank runs for `test_distributed.py`. `sharding.py` explains the notation.

`ranks.py` gives pytest the other files as tests, and this one as a plugin with their fixtures.
"""

import pytest
import torch


@pytest.fixture(autouse=True)
def _same_numbers_on_all_ranks():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _skip_repeats_on_a_grid(request):
    if request.node.get_closest_marker("line"):
        request.getfixturevalue("line")


@pytest.fixture
def line(mesh):
    if mesh.ndim > 1:
        pytest.skip("the smaller meshes cover it")
    return mesh


@pytest.fixture
def grid(mesh):
    if mesh.ndim < 2:
        pytest.skip("needs a 2-D mesh")
    return mesh
