"""Number types for flags. `infra.cli` refuses a value outside its type's range."""

from typing import Annotated

from annotated_types import Ge, Gt, Le

Count = Annotated[int, Ge(0)]
Size = Annotated[int, Ge(1)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Share = Annotated[float, Ge(0), Le(1)]
