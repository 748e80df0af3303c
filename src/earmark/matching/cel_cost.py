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
    """Split an expression into its tokens, without its comments. A string literal is one token."""
    return [token for token in _TOKEN.findall(expression) if not token.startswith("//")]


def estimate(expression: str) -> int:
    """Return an upper estimate of the bytes that evaluating the expression handles, to compare with LIMIT."""
    words = tokens(expression)
    calls = [index for index, word in enumerate(words[:-1]) if words[index + 1] == "("]
    value_size = len(expression) + 256
    for index in calls:
        if words[index] in _MULTIPLIERS:
            value_size *= len(expression)
        elif words[index] in _BINDERS:
            arguments = Counter(_arguments(words, index + 1))
            variable = next((word for word in arguments if word != "("), "")
            uses = arguments[variable] - 1  # Its first mention declares it.
            value_size *= max(1, uses)
    loops = sum(words[index] in _LOOPS for index in calls)
    longest_list = max(32, words.count(","), len(expression) if "split" in words else 0)
    return value_size * int(min(_ITERATION_LIMIT, longest_list**loops))


def _arguments(words: list[str], opening: int) -> list[str]:
    """Return the tokens between the parenthesis at `opening` and the one that closes it."""
    depth = 0
    for index in range(opening, len(words)):
        depth += (words[index] == "(") - (words[index] == ")")
        if depth == 0:
            return words[opening + 1 : index]
    return []
