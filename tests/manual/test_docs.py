import re

import pytest
from paths import ROOT

from sched_jax.registry import POLICIES
from sched_jax.scenario.knobs import knobs_of


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda p: p.stem
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", POLICIES)
def test_each_policy_is_documented(name):
    page = (ROOT / "docs/policies.md").read_text()
    assert all(f"`{word}" in page for word in (name, *knobs_of(POLICIES[name].default)))


def test_no_two_classes_share_a_name():
    files = [*ROOT.glob("sched_jax/**/*.py"), *ROOT.glob("experiments/**/*.py")]
    text = "\n".join(path.read_text(encoding="utf-8") for path in files)
    names = re.findall(r"^class ([A-Z]\w*)", text, re.MULTILINE)
    assert len(names) > 100 and not {name for name in names if names.count(name) > 1}
