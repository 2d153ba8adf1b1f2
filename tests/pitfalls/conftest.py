"""The ways in which tile compilers give wrong numbers, each tried on every emitter."""

import functools

import pytest

from tests import checking


@pytest.fixture
def check(run, target):
    return functools.partial(checking.check, run, target)


@pytest.fixture
def agree(run):
    return functools.partial(checking.agree, run)


@pytest.fixture
def draw():
    return checking.Draw()


@pytest.fixture(
    params=[
        pytest.param("sm_80", marks=pytest.mark.slow),
        "sm_90a",
        "sm_100a",
        pytest.param("sm_120a", marks=pytest.mark.sweep),
    ]
)
def target(request):
    return request.param
