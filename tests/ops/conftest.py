import pytest

import tilec
from tests.conftest import card_runs
from tilec.runtime.targets import parse_target


@pytest.fixture(autouse=True)
def poisoned_outputs():
    """What the operators allocate starts as NaN."""
    torch = pytest.importorskip("torch")
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((torch, "empty"), (torch, "empty_permuted"), (torch.Tensor, "new_empty")):
            patch.setattr(owner, name, _poisoning(getattr(owner, name), torch))
        yield


def _poisoning(allocate, torch):
    def poisoned(*args, **keywords):
        made = allocate(*args, **keywords)
        if type(made) is torch.Tensor and made.is_floating_point():
            made.data.fill_(torch.nan)
        return made

    return poisoned


@pytest.fixture
def on_target(target):
    """Builds the ready kernels for `target`. With a GPU, only the targets that it can run."""
    from tests.ops.support import DEVICE

    if DEVICE == "cuda" and not card_runs(parse_target(target)):
        pytest.skip(f"the GPU cannot run {target}")
    with tilec.ops.options(target=target):
        yield
