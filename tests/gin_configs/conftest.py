import pytest
from gin import config, selector_map


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    """Saves text as UTF-8, or bytes as they are, and returns the relative path."""

    def write(content, name="run.gin"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture
def own_registry(monkeypatch):
    """gin cannot unregister, so a test that registers names gets a copy of the registry."""
    registry = selector_map.SelectorMap()
    for selector, configurable in config._REGISTRY.items():
        registry[selector] = configurable
    monkeypatch.setattr(config, "_REGISTRY", registry)
    monkeypatch.setattr(config, "_INVERSE_REGISTRY", dict(config._INVERSE_REGISTRY))
