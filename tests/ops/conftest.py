import pytest

import tilec
from tests.conftest import card_runs
from tilec.runtime.targets import parse_target


@pytest.fixture(autouse=True)
def poisoned_outputs():
    """What the operators allocate starts as NaN."""
    torch = pytest.importorskip("torch")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("empty", "empty_permuted", "empty_strided"):
            patch.setattr(torch, name, _poisoning(getattr(torch, name), torch))
        patch.setattr(torch.Tensor, "new_empty", _poisoning(torch.Tensor.new_empty, torch))
        yield


@pytest.fixture(autouse=True)
def no_stale_shortcuts():
    """A shortcut would go past whatever a test has patched since it was made."""
    known, setattr = pytest.importorskip("tilec.ops.shortcuts")._known, pytest.MonkeyPatch.setattr
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pytest.MonkeyPatch, "setattr", lambda *args, **kw: (known.clear(), setattr(*args, **kw))[1])
        known.clear()
        yield


def _poisoning(allocate, torch):
    from tilec.ops.blocks import is_dry_run

    def poisoned(*args, **keywords):
        made = allocate(*args, **keywords)
        if type(made) is torch.Tensor and made.is_floating_point() and made.numel() and not is_dry_run():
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
