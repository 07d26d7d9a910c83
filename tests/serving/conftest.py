from pathlib import Path

import pytest


@pytest.fixture
def checkout(engines_python, tmp_path, monkeypatch):
    """Puts a vLLM with edited files on the engine's path. All else links to the installed one."""
    (installed,) = engines_python.parents[1].glob("lib/*/site-packages/vllm")
    monkeypatch.setenv("PYTHONPATH", str(root := tmp_path / "checkout"))

    def edit(file, old, new):
        for folder in reversed(Path(file).parents):
            if (mirror := root / "vllm" / folder).is_symlink() or not mirror.exists():
                mirror.unlink(missing_ok=True)
                mirror.mkdir(parents=True)
                for path in (installed / folder).iterdir():
                    if path.name != "__pycache__":
                        (mirror / path.name).symlink_to(path)
        source = (edited := root / "vllm" / file).read_text()
        assert source.count(old) == 1
        edited.unlink()
        edited.write_text(source.replace(old, new))

    return edit
