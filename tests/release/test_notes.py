import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("version", "tag", "said"),
    [
        ("0.2.0", "v0.2.0", "### New\nthis\n"),
        ("0.2.0", "v0.1.0", "version is not 0.1.0"),
        ("0.3", "v0.3", "nothing under"),
    ],
)
def test_a_tag_needs_its_version_and_its_notes(tmp_path, version, tag, said):
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(Path(__file__).parents[2] / "scripts/release-notes", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").write_text(f'version = "{version}"\n')
    (tmp_path / "CHANGELOG.md").write_text("# Changes\n## 0.2.0\n### New\nthis\n\n## 0.1.0\nthat\n")
    result = subprocess.run([script, tag], capture_output=True, text=True)
    assert (result.stdout == said) if tag == "v0.2.0" else (result.returncode == 1 and said in result.stderr)
