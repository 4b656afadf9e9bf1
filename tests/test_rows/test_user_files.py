"""Importing a Python file or an installed module of the user's."""

import multiprocessing
import os
import sys

import pytest
import torch
from scripts import flags

from infra.errors import UsageError
from infra.rows.tasks import import_file, import_module


def test_a_spawned_worker_finds_the_file_and_those_beside_it(tmp_path):
    folder = tmp_path / "my rewards.v2"
    folder.mkdir()
    (folder / "factor_beside.py").write_text("FACTOR = 7\n")
    file = folder / "json.py"
    file.write_text("from factor_beside import FACTOR\ndef times(x):\n    return FACTOR * x\n")
    module = import_file(str(file))
    assert module is import_file(str(folder / ".." / folder.name / "json.py"))
    assert not hasattr(sys.modules["json"], "times")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(module.times, [6]).get(timeout=120) == 42


@pytest.mark.parametrize("call", ["sys.exit()", "sys.exit(0)", "sys.exit('usage')"])
def test_a_file_that_exits_is_refused(tmp_path, call):
    (tmp_path / "mine.py").write_text(f"import sys\n{call}\n")
    with pytest.raises(UsageError, match=r"SystemExit.*mine.py, line 2.*__main__"):
        import_file(str(tmp_path / "mine.py"))


def test_what_an_import_changes_is_undone(tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import os, torch\nos.chdir({str(tmp_path)!r})\n"
        "torch.set_grad_enabled(False)\ntorch.set_default_dtype(torch.float64)\n"
    )
    before = os.getcwd()
    import_file(str(tmp_path / "mine.py"))
    assert os.getcwd() == before
    assert torch.is_grad_enabled() and torch.get_default_dtype() == torch.float32


def test_a_module_is_imported_by_its_dotted_name(tmp_path, monkeypatch):
    (tmp_path / "my_checkers").mkdir()
    (tmp_path / "my_checkers" / "maths.py").write_text("LIMIT = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_module("my_checkers.maths").LIMIT == 3
    with pytest.raises(UsageError, match=r"my_checkers.logic cannot be imported: ModuleNotFound"):
        import_module("my_checkers.logic")


def test_the_note_on_settings_names_a_users_task_by_its_path(tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text("SETTINGS = {'max_new_tokens': 7}")
    flags("grpo", "--task", file)
    assert f"edit SETTINGS in {file}." in capsys.readouterr().err
