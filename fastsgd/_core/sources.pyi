from collections.abc import Callable
from typing import Any

from numpy.random import Generator
from typing_extensions import disjoint_base

@disjoint_base
class Source: ...

@disjoint_base
class UserFunction(Source): ...

@disjoint_base
class PythonFunction(UserFunction):
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        dim: int,
        rng: Generator | None,
        convert: Callable[[Any], Any],
    ) -> None: ...

@disjoint_base
class CompiledFunction(UserFunction):
    def __init__(
        self, owner: object, address: int, dim: int, rng: Generator
    ) -> None: ...
