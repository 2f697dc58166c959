"""What the integrations with Accelerate, Trainer and Lightning are made of."""

import importlib.util


def require(extra: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f'deepcompile.integrations.{extra} needs {package}. Run: pip install "deepcompile[{extra}]"',
                name=package,
            )
