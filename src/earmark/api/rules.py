"""Admission rules, written once in CEL.

The API server enforces them from the CRDs. The same text is evaluated here for objects that come from files, or
that were stored before a rule existed, so the two cannot drift apart.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

import orjson
from cel_expr_python import cel


@dataclass(frozen=True)
class Rule:
    rule: str
    message: str
    field: str | None = None
    """The child field that a refusal points at."""

    @property
    def is_transition(self) -> bool:
        return "oldSelf" in self.rule

    def schema(self) -> dict[str, str]:
        return {"rule": self.rule, "message": self.message} | ({"fieldPath": f".{self.field}"} if self.field else {})


def immutable(field: str) -> Rule:
    same = f"has(self.{field}) == has(oldSelf.{field}) && (!has(self.{field}) || self.{field} == oldSelf.{field})"
    return Rule(same, f"{field} is immutable", field)


def exactly_one(*fields: str) -> Rule:
    present = " + ".join(f"(has(self.{field}) ? 1 : 0)" for field in fields)
    return Rule(f"{present} == 1", f"set exactly one of {', '.join(fields)}")


def block_rules(selector: str, values: tuple[str, ...]) -> tuple[Rule, ...]:
    """Each value of the selector field needs the block named after it."""
    return tuple(
        Rule(
            f"self.{selector} != '{value}' || has(self.{value.lower()})",
            f"{value.lower()} is required when {selector} is {value}",
            value.lower(),
        )
        for value in values
    )


_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_KEY = f"^({_LABEL}([.]{_LABEL})*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{{0,61}}[A-Za-z0-9])?$"


def key_syntax(field: str) -> Rule:
    valid = f"k.matches('{_KEY}') && !k.matches('^[^/]{{254}}')"
    return Rule(f"!has(self.{field}) || self.{field}.all(k, {valid})", "keys must follow Kubernetes syntax", field)


def label_rules(field: str) -> tuple[Rule, ...]:
    ours = f"!has(self.{field}) || self.{field}.all(k, !k.startsWith('modelplane.ai/'))"
    return key_syntax(field), Rule(ours, "keys cannot begin with modelplane.ai/", field)


@cache
def _program(rule: str) -> cel.Expression:
    return cel.NewEnv(variables={"self": cel.Type.DYN}).compile(rule)


@lru_cache(maxsize=4096)
def first_broken(rules: tuple[Rule, ...], value: str) -> Rule | None:
    """The first rule that a JSON value breaks. Cached, because a fleet repeats the same templates many times."""
    data = {"self": orjson.loads(value)}
    for rule in rules:
        if not rule.is_transition and _program(rule.rule).eval(data=data).value() is not True:
            return rule
    return None
