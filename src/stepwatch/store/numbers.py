"""The numbers in records, with the bounds that a damaged file is held to."""

import sys
from typing import Annotated

from msgspec import Meta

# Far beyond any real figure, and small enough for sums of them to fit in 64 bits.
Whole = Annotated[int, Meta(ge=-(2**61), le=2**61)]
Real = Annotated[float, Meta(ge=-1e18, le=1e18)]
Count = Annotated[int, Meta(ge=0, le=2**20)]
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]  # a script's own
