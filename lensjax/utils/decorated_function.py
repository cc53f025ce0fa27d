"""A base for objects that a decorator puts in the place of a function."""

import sys
from collections.abc import Callable
from typing import SupportsIndex

from lensjax.utils.types import PyTree


class DecoratedFunction:
    """Gives a dataclass the name and docstring of its `formula`, and makes it picklable."""

    formula: Callable[..., PyTree]
    name: str

    def __post_init__(self) -> None:
        vars(self).update(
            __name__=getattr(self.formula, "__name__", self.name),
            __module__=self.formula.__module__,
            __doc__=self.formula.__doc__,
            __wrapped__=self.formula,
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[PyTree, ...]:
        """Pickle by reference if the function's name is bound to this object."""
        function_name = vars(self)["__name__"]
        module_attribute = getattr(sys.modules.get(self.__module__), function_name, None)
        return function_name if module_attribute is self else super().__reduce_ex__(protocol)
