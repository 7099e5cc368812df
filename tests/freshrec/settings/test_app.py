"""Loading of settings from flags, environment variables and the TOML file."""

from pathlib import Path

import pytest

from freshrec.errors import InputError
from freshrec.settings.app import AppSettings, load_settings
from store.tables.settings import get_given_values
from tests.support import REPOSITORY_ROOT


def test_flags_override_environment_and_file(monkeypatch):
    """Environment variables override the file in turn."""
    Path("freshrec.toml").write_text('top = 3\nneighbours = 4\nsimilarity = "pearson"\nat = 2004-08-31\n')
    monkeypatch.setenv("FRESHREC_TOP", "5")
    monkeypatch.setenv("FRESHREC_NEIGHBOURS", "6")
    monkeypatch.setenv("FRESHREC_PURCHASE_BOUNDARIES", "7, 14")
    settings = load_settings({"top": "7"}, None)
    assert settings.top == 7
    assert settings.neighbours == 6
    assert settings.purchase_boundaries == (7, 14)
    assert settings.similarity == "pearson"
    assert settings.at == 1_093_910_400_000


@pytest.mark.parametrize(
    ("toml", "expected_error"),
    [
        ("topp = 3", "no setting topp in freshrec.toml"),
        ("top = 0", "top in freshrec.toml"),
        ("top = ", "not valid TOML"),
    ],
)
def test_invalid_settings_file_is_reported(toml, expected_error):
    Path("freshrec.toml").write_text(toml)
    with pytest.raises(InputError, match=expected_error):
        load_settings({}, None)


def test_given_values_come_from_every_source(monkeypatch):
    """A value that equals the default is given too, and "none" unsets."""
    assert get_given_values(load_settings({}, None)) == {}
    Path("freshrec.toml").write_text('at = "none"\npartitions = 2\n')
    monkeypatch.setenv("FRESHREC_TOP", "10")
    settings = load_settings({"retention": "none"}, None)
    assert get_given_values(settings) == {"at": None, "top": 10, "retention": None}


def test_metrics_token_must_differ_from_read_token():
    token = "token-0123456789abcdef"
    with pytest.raises(InputError, match="must differ"):
        load_settings({"http_read_token": token, "http_metrics_token": token}, None)


def test_docs_describe_every_setting():
    document = (REPOSITORY_ROOT / "docs" / "settings.md").read_text()
    assert [name for name in AppSettings.model_fields if f"`{name}`" not in document] == []
