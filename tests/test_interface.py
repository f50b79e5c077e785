"""The promises of each release. `make reference` records a new one; a line that changes or goes may break a program."""

import pytest

from tests.processes import ROOT
from tools import interface, write_reference


@pytest.mark.parametrize("name", interface.LISTS)
def test_the_promises_are_those_recorded(name):
    assert interface.LISTS[name]() == (ROOT / "tests/fixtures" / name).read_text().splitlines()


@pytest.mark.parametrize("page", write_reference.PAGES)
def test_the_reference_is_current(page):
    assert write_reference.PAGES[page]() == (ROOT / "docs" / page).read_text()


def test_everything_public_is_described():
    named = [entry for entry in interface.entries() if entry.arguments]
    assert [entry.name for entry in named if not write_reference.description(entry).strip()] == []
