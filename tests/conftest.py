"""Settings for the whole suite."""

import gc
import os
import shutil
import signal
import tempfile

import hypothesis.strategies
import pytest

# Keras keeps the back end of its first import, whichever test makes that.
os.environ.setdefault("KERAS_BACKEND", "torch")
# Idle threads that spin would take the other worker's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# Importing frameworks and compiling make millions of objects that live long.
gc.set_threshold(50_000)

# A first example may compile a kernel, so no example has a deadline.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Start from an empty kernel cache, and leave the user's own alone."""
    # A shell's background jobs start with Ctrl-C ignored, and some tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not os.environ.get("TYPEDOPT_CACHE_DIR"):
        folder = os.environ["TYPEDOPT_CACHE_DIR"] = tempfile.mkdtemp(prefix="typedopt-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder))


def pytest_collection_modifyitems(config, items):
    """Run the files with slow tests first, so that no worker is left alone with one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)
    # Hypothesis' first run looks for what refers to its generator, and misses a frozen object.
    hypothesis.given(hypothesis.strategies.none())(lambda _: None)()
    gc.freeze()  # Collections need not visit the frameworks again.
    config.add_cleanup(gc.unfreeze)  # Or else Triton reports its objects as leaked on exit.


@pytest.fixture
def no_collector():
    """Keep a test's signals out of the callbacks and finalizers that a collection runs."""
    gc.disable()
    yield
    gc.enable()
