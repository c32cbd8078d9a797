"""Say so in one line if an adapter's framework is missing or too old."""

import importlib.util


def require(package: str, title: str, oldest: tuple[int, int]) -> None:
    """Import a package, which has the name of its adapter."""
    needs = f"typedopt.adapters.{package} needs {title}"
    if not importlib.util.find_spec(package):
        raise ModuleNotFoundError(f"{needs}; run: pip install {package}", name=package)
    version = importlib.import_module(package).__version__
    if tuple(map(int, version.split(".")[:2])) < oldest:
        raise ImportError(
            f"{needs} {oldest[0]}.{oldest[1]} or later, not {version}; "
            f"run: pip install -U {package}",
            name=package,
        )
