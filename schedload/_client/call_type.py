"""What `steps.call` means to a type checker. Import this only under TYPE_CHECKING."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

P = ParamSpec("P")
T = TypeVar("T")


class call(Generic[P, T]):
    """A method that blocks in a class for `with`, and is awaited in one for `async with`."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None: ...

    @overload
    def __get__(self, instance: None, owner: type) -> Callable[Concatenate[Any, P], Any]: ...
    @overload
    def __get__(self, instance: AbstractContextManager[Any], owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(
        self, instance: AbstractAsyncContextManager[Any], owner: type
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, instance: object, owner: type) -> Any: ...
