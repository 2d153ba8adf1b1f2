import pytest

from tests.autotuner import support
from tilec.autotuner import machine, results


@pytest.fixture(autouse=True)
def own_results(tmp_path, monkeypatch):
    """Builds stay in the shared cache, but no test meets another's results."""

    class Cache:
        is_cache_enabled, key_of = results.cache.is_cache_enabled, results.cache.key_of

        def directory():
            return tmp_path / "cache"

    monkeypatch.setattr(results, "cache", Cache)


@pytest.fixture
def card(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(machine, "this_machine", support.a_card)


@pytest.fixture
def no_card(monkeypatch):
    monkeypatch.setattr(machine, "this_machine", support.no_card)
