"""Read linear hypotheses from text such as "educ = 0, a - 2*b = 1". Nothing is evaluated as code.

A name may hold any character, as `C(g)[T.a-b]` and `bs(x, df=4)[1]` do, so the text cannot be
split into words first. Where an operand is due, the parser looks for the longest name that fits.

    hypotheses = equation ("," equation)*      sum     = product (("+" | "-") product)*
    equation   = sum ("=" sum)*                product = signed (("*" | "/") signed)*
    signed     = ("+" | "-")* (name | `name` | number | "(" sum ")")
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .collinearity import listed

_NUMBER = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_AFTER_OPERAND = re.compile(r"\s*(?:[-+*/=,)]|\Z)")
_SPACE = re.compile(r"\s*")
#: What was probably meant as one name: all up to the next operator outside brackets.
_WORD = re.compile(r"(?:\[[^\]]*\]|\((?:[^()]|\([^()]*\))*\)|[^-+*/=,)])*")


class Hypotheses(NamedTuple):
    """``rows @ params + offsets = values``: (q, n), (q,) and (q,)."""

    rows: np.ndarray
    offsets: np.ndarray
    values: np.ndarray
    #: Some of the text was an equation, and so gave its own value.
    equated: bool


def is_text(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return any(isinstance(each, str) for each in given)
    return isinstance(given, str)


class _Parser:
    """A linear form is an array: each parameter's coefficient, and then a constant."""

    def __init__(self, argument: str, text: str, names: Sequence[str]) -> None:
        self.argument, self.text, self.names = argument, text, names
        self.at, self.on_right = 0, False
        self.places: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            self.places[name.strip()].append(place)
        self.lengths = sorted({len(name) for name in self.places if name}, reverse=True)

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.argument}={self.text!r} {problem}")

    def unexpected(self, wanted: str) -> ValueError:
        rest = self.text[self.at :]
        return self.error(
            f"needs {wanted} {f'at {rest!r}' if rest else 'at its end'}. "
            'Write linear hypotheses such as "a - 2*b = 1e-3, c = 0".'
        )

    def skip_space(self) -> None:
        self.at += len(_found(_SPACE, self.text, self.at))

    def take(self, *symbols: str) -> str | None:
        """Move past whichever of these comes next."""
        self.skip_space()
        symbol = next((each for each in symbols if self.text.startswith(each, self.at)), None)
        self.at += len(symbol or "")
        return symbol

    def equations(self) -> list[list[np.ndarray]]:
        """The sides of each equation."""
        equations = [self.sides()]
        while self.take(","):
            equations.append(self.sides())
        if self.at < len(self.text):
            raise self.unexpected("an operator")
        return equations

    def sides(self) -> list[np.ndarray]:
        self.on_right = False
        sides = [self.sum()]
        while self.take("==", "="):
            self.on_right = True
            sides.append(self.sum())
        return sides

    def sum(self) -> np.ndarray:
        form = self.product()
        while sign := self.take("+", "-"):
            form = form + self.product() if sign == "+" else form - self.product()
        return form

    def product(self) -> np.ndarray:
        form = self.signed()
        while operator := self.take("*", "/"):
            factor = self.signed()
            if operator == "*" and factor[:-1].any():
                form, factor = factor, form
            if factor[:-1].any():
                raise self.error(
                    "is not linear: multiply and divide only by numbers. An interaction's name "
                    "has a colon, and a number that is also a name needs a point, as in 2.0."
                )
            form = form * factor[-1] if operator == "*" else form / factor[-1]
        return form

    def signed(self) -> np.ndarray:
        sign = 1
        while (form := self.operand()) is None:
            if not (symbol := self.take("+", "-")):
                raise self.unknown(_found(_WORD, self.text, self.at).strip().strip("`"))
            sign = -sign if symbol == "-" else sign
        return sign * form

    def operand(self) -> np.ndarray | None:
        self.skip_space()
        text, start = self.text, self.at
        number = _found(_NUMBER, text, start)
        for word in (text[start : start + length] for length in self.lengths):
            if word in self.places and len(word) >= len(number) and self.ends_operand(word):
                if self.on_right and _NUMBER.fullmatch(word.removeprefix("-")):
                    raise self.error(
                        f"is ambiguous, since {word} is a name as well as a number. Write "
                        f"`{word}` for the parameter, or {float(word):e} for the number."
                    )
                return self.parameter(word, self.places[word])
        if number and self.ends_operand(number):
            return np.append(np.zeros(len(self.names)), float(number))
        if text.startswith("`", start):
            fitting = (name for name in self.names if text.startswith(f"`{name}`", start))
            if (name := max(fitting, key=len, default=None)) is not None:
                self.at += len(name) + 2
                return self.parameter(name, [j for j, x in enumerate(self.names) if x == name])
        if not self.take("("):
            return None
        form = self.sum()
        if not self.take(")"):
            raise self.unexpected("a closing bracket")
        return form

    def ends_operand(self, word: str) -> bool:
        """Move past the word that comes next, unless it is only the start of a longer one."""
        whole = _AFTER_OPERAND.match(self.text, self.at + len(word)) is not None
        self.at += len(word) * whole
        return whole

    def parameter(self, name: str, places: list[int]) -> np.ndarray:
        if len(places) > 1:
            raise self.error(
                f"names {name!r}, but {len(places)} parameters are called that. "
                "Pass an array, in the order of params."
            )
        return np.eye(1, len(self.names) + 1, places[0])[0]

    def unknown(self, word: str) -> ValueError:
        if not word:
            return self.unexpected("a name or a number")
        every = f" The names are {listed([repr(name) for name in self.names])}."
        hint = suggestion(word, self.names) or every
        return self.error(f"names {word!r}, which is no parameter.{hint}")


def _found(pattern: re.Pattern[str], text: str, start: int) -> str:
    match = pattern.match(text, start)
    return match[0] if match else ""


def suggestion(word: str, names: Sequence[str]) -> str:
    """A question that lists the names spelt nearly so, or that hold the word as its dummies do."""
    by_lower_case = {name.lower(): name for name in names}
    near = [by_lower_case[x] for x in difflib.get_close_matches(word.lower(), by_lower_case)]
    holds = re.compile(rf"(?<!\w){re.escape(word)}(?!\w)", re.IGNORECASE).search
    near = list(dict.fromkeys([*near, *filter(holds, names)]))
    return f" Did you mean {listed([repr(name) for name in near])}?" if near else ""


def parse(argument: str, given: str | Sequence[str], names: Sequence[str]) -> Hypotheses:
    """A sum alone is set against 0, and "a = b = c" stands for "a = b, b = c"."""
    pairs, equated, zero = [], False, np.zeros(len(names) + 1)
    for text in [given] if isinstance(given, str) else given:
        if not isinstance(text, str):
            raise TypeError(f"{argument} mixes text with {text!r}. Pass every row as text.")
        parser = _Parser(argument, text, names)
        with np.errstate(all="ignore"):
            equations = parser.equations()
        for sides in equations:
            equated |= len(sides) > 1
            for left, right in pairwise(sides if len(sides) > 1 else [*sides, zero]):
                if not np.isfinite(np.stack([left, right])).all():
                    raise parser.error("overflows or divides by zero. Use finite numbers.")
                if np.array_equal(left[:-1], right[:-1]):
                    raise parser.error("has a part that involves no parameter. Leave that out.")
                pairs.append((left, right))
    left, right = map(np.array, zip(*pairs, strict=True))
    return Hypotheses(left[:, :-1] - right[:, :-1], left[:, -1], right[:, -1], equated)
