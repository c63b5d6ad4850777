"""The steps or ranks that `--steps` and `--ranks` select."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepwatch.system.errors import InputError

_PART = re.compile(r"(\d{1,15})|(\d{0,15})([-:])(\d{0,15})", re.ASCII)
_ENDLESS = 2**62  # the end of a range that is left open


@dataclass(frozen=True)
class Selection:
    """A set of numbers, as in `0,4-7`. The default holds every number."""

    text: str = ""  # empty for all
    ranges: tuple[range, ...] = (range(-_ENDLESS, _ENDLESS),)

    @classmethod
    def parse(cls, text: str | None, flag: str) -> "Selection":
        """A flag's value. `2-4` includes its end, and `2:5` leaves it out, as a slice does."""
        if text is None:
            return cls()
        matches = [_PART.fullmatch(part.strip()) for part in text.split(",")]
        ranges = tuple(
            range(int(one), int(one) + 1)
            if one
            else range(int(first or 0), int(last or _ENDLESS) + (sign == "-"))
            for one, first, sign, last in (match.groups() for match in matches if match)
        )
        if not (all(matches) and all(ranges)):
            raise InputError(f"{flag} can't be {text!r}. Give numbers and ranges, such as 0,4-7")
        return cls(text, ranges)

    def lacks(self, numbers: list[int]) -> bool:
        """Whether some number or range in it matches none of these."""
        return bool(self.text) and not all(any(x in each for x in numbers) for each in self.ranges)

    def holds(self, numbers: ArrayLike) -> NDArray[np.bool_]:
        given = np.asarray(numbers, np.int64)
        found: NDArray[np.bool_] = np.any(
            [(given >= each.start) & (given < each.stop) for each in self.ranges], axis=0
        )
        return found
