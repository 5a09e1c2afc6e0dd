"""The kinds of option that codecs take."""

from typing import Annotated

from pydantic import Field

Count = Annotated[int, Field(ge=1, lt=2**62, strict=True)]
Fraction = Annotated[float, Field(gt=0, le=1, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Levels = Annotated[int, Field(ge=1, le=2**20, strict=True)]
Switch = Annotated[bool, Field(strict=True)]
