import pytest

from tightfit.engine.spec.errors import ConfigError
from tightfit.engine.spec.text import read_text


@pytest.mark.parametrize("text", ["steps: 3\nseed: 1\n", "# Año\nname: crème\n", "\nsteps: 3\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_config_reads_the_same_however_an_editor_saved_it(tmp_path, text, encoding):
    (tmp_path / "job.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "job.yaml") == text


def test_file_that_is_no_text_is_named(tmp_path):
    (tmp_path / "job.yaml").write_bytes(bytes(range(256)))
    with pytest.raises(ConfigError, match=r"job\.yaml is not text.*UTF-8"):
        read_text(tmp_path / "job.yaml")


def test_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"job\.yaml cannot be read: No such file"):
        read_text(tmp_path / "job.yaml")
