"""Rules of the code's layout that the import linter cannot state."""

import re

from tests.support import ROOT

PACKAGES = ("thinwire", "simulations", "fl_app", "clients", "strategies", "thinwire_link")
OLDER = r"client|common|server\.(client_manager|client_proxy|strategy)"
PUBLIC = rf"flwr\.(app|clientapp(\.typing)?|serverapp(\.strategy)?|{OLDER}) "


def test_flowers_private_parts_are_imported_in_one_module():
    importers = {
        str(path.relative_to(ROOT))
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        if re.search(rf"^ *(from|import) (?!{PUBLIC})flwr\b", path.read_text(), re.MULTILINE)
    }
    assert importers == {"thinwire_link/common/flower_internals.py"}
