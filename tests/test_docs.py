"""The manual's links lead somewhere, its manifests are valid, and it knows every reason and metric."""

import re
from typing import get_args

import pytest

from earmark.accounting import usage
from earmark.clouds.cloud import Failure
from earmark.controllers.reporting.metrics import metrics
from earmark.controllers.runtime.context import Context
from earmark.controllers.runtime.store import Store
from tests import builders as b
from tests.accounting.test_usage import planned
from tests.driving import earmark
from tools.generate import ROOT

PAGES = {each: each.read_text(encoding="utf-8") for each in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


@pytest.mark.parametrize("page", PAGES, ids=lambda each: each.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_manifests():
    blocks = [each for text in PAGES.values() for each in re.findall(r"```yaml\n(apiVersion.*?)```", text, re.DOTALL)]
    assert len(blocks) > 5
    assert earmark("plan", "-f", "-", input="---\n".join(blocks), check=False).returncode == 0


def test_every_reason_for_a_false_condition_is_explained():
    source = " ".join(each.read_text(encoding="utf-8") for each in ROOT.glob("src/earmark/**/*.py"))
    said = r'(?:condition\(\s*[\w"]+,\s*False,|\b(?:_not_ready|_unusable|freeze)\(|\.problem =)\s*\(?\s*"(\w+)"'
    reasons = {*re.findall(said, source), *get_args(Failure)}
    assert len(reasons) > 30
    assert {each for each in reasons if f"`{each}`" not in PAGES[ROOT / "docs/troubleshooting.md"]} == set()


def test_every_metric_is_listed():
    context = Context(Store(None), None, None, overview=planned(b.reservation()))
    context.usage = usage.advanced(None, usage.rates_of(context.overview), b.NOW)
    names = [each.name + "_total" * (each.type == "counter") for each in metrics(context, [], leads=True)]
    assert [
        each for each in names if f"`{each.removeprefix('earmark_')}`" not in PAGES[ROOT / "docs/monitoring.md"]
    ] == []
