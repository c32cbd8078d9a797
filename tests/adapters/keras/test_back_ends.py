"""Run the `check_*.py` files on each of Keras' back ends, which takes a process for each."""

import subprocess
import sys
from pathlib import Path

import pytest
from processes import quick_xla

HERE = Path(__file__).parent

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", ["jax", "tensorflow", "torch"])
def test_checks_pass(backend, tmp_path):
    checks = sorted(HERE.glob("check_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "checks", *checks]
    settings = {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    subprocess.run(command, env=quick_xla(tmp_path) | settings, check=True, timeout=900)


def test_without_keras_the_error_names_the_install_command():
    script = "import sys; sys.modules['keras'] = None; import typedopt.adapters.keras"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install keras" in done.stderr


def test_an_older_keras_gets_one_clear_message(tmp_path):
    (tmp_path / "keras.py").write_text("__version__ = '3.9.2'")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import typedopt.adapters.keras"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs Keras 3.12 or later, not 3.9.2" in done.stderr.splitlines()[-1]
