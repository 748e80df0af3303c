"""A bound on what a CEL expression can cost, read from its text.

The runtime limits iterations and depth but not memory, and cannot be interrupted, so an expression must be refused
before it runs. A value can only grow exponentially by being named and then used more than once, or by a function that
multiplies a string. The estimate multiplies those factors, so it overstates, but ordinary selectors stay far below it.
"""

import re
from collections import Counter

LIMIT = 2**25

_ITERATION_LIMIT = 10_000
_TOKEN = re.compile(
    r"""//[^\n]*
      | (?:[bB]?[rR]|[rR][bB]) (?:'''.*?''' | \"\"\".*?\"\"\" | '[^'\n]*' | "[^"\n]*")
      | [bB]? (?:'''(?:\\.|[^\\])*?''' | \"\"\"(?:\\.|[^\\])*?\"\"\" | '(?:\\.|[^'\\])*' | "(?:\\.|[^"\\])*")
      | \w+ | \S""",
    re.VERBOSE | re.DOTALL,
)
_LOOPS = {"all", "exists", "exists_one", "existsOne", "filter", "map"}
_BINDERS = _LOOPS | {"bind", "optMap", "optFlatMap"}
_MULTIPLIERS = {"replace", "join", "format"}


def tokens(expression: str) -> list[str]:
    return [token for token in _TOKEN.findall(expression) if not token.startswith("//")]


def estimate(expression: str) -> int:
    words = tokens(expression)
    calls = [index for index, word in enumerate(words[:-1]) if words[index + 1] == "("]
    size = len(expression) + 256
    for index in calls:
        if words[index] in _MULTIPLIERS:
            size *= len(expression)
        elif words[index] in _BINDERS:
            arguments = Counter(_arguments(words, index + 1))
            variable = next((word for word in arguments if word != "("), "")
            size *= max(1, arguments[variable] - 1)
    loops = sum(words[index] in _LOOPS for index in calls)
    longest = max(32, words.count(","), len(expression) if "split" in words else 0)
    return size * int(min(_ITERATION_LIMIT, longest**loops))


def _arguments(words: list[str], opening: int) -> list[str]:
    depth = 0
    for index in range(opening, len(words)):
        depth += (words[index] == "(") - (words[index] == ")")
        if depth == 0:
            return words[opening + 1 : index]
    return []
