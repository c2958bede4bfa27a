from importlib.util import find_spec
from pkgutil import resolve_name

import pytest

from engine import entry_points


@pytest.mark.parametrize("name", [name for name in vars(entry_points) if name.isupper()])
def test_entry_point_resolves(name):
    target = getattr(entry_points, name)
    assert callable(resolve_name(target)) if ":" in target else find_spec(target) is not None
