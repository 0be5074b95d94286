import jax
from jax import lax

from autopm.frontend import table
from autopm.frontend.registry import RULES
from tests.jobs import ROOT

EXPLAINED = {name for names in table.WITHOUT_RULE for name in names.split()}


def test_every_primitive_has_a_rule_or_a_reason():
    modules = (lax, lax.linalg, jax.random)
    names = {getattr(module, name).name for module in modules for name in dir(module) if name.endswith("_p")}
    assert len(names) > 140
    assert names - EXPLAINED - RULES.keys() == set()
    assert EXPLAINED.isdisjoint(RULES)


def test_the_page_is_current():
    written = (ROOT / "docs/primitives.md").read_text(encoding="utf-8")
    assert written == table.page(), "Run: python -m autopm.frontend.table > docs/primitives.md"
