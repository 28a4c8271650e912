"""Turning a function of the protocol layer into a blocking method and an awaited one."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

P = ParamSpec("P")
T = TypeVar("T")


class call(Generic[P, T]):
    """Marks a method of a base class. `driven` replaces it in each subclass."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> None:
        self.method = method

    if TYPE_CHECKING:  # It blocks in a class for `with`, and is awaited in one for `async with`.

        @overload
        def __get__(self, instance: None, owner: type) -> Callable[Concatenate[Any, P], Any]: ...

        @overload
        def __get__(self, instance: AbstractContextManager[Any], owner: type) -> Callable[P, T]: ...

        @overload
        def __get__(
            self, instance: AbstractAsyncContextManager[Any], owner: type
        ) -> Callable[P, Coroutine[Any, Any, T]]: ...

        def __get__(self, instance: object, owner: type) -> Any: ...


def api_call(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], on: str = "_api"
) -> call[P, T]:
    """A `call` of a function whose first argument is the client's attribute `on`."""

    def on_api(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> Coroutine[Any, Any, T]:
        return method(getattr(self, on), *arguments, **keywords)

    return call(wraps(method)(on_api))


def driven(driver: Callable[[Any], Any]) -> Callable[[type[T]], type[T]]:
    """Give a class each `call` of its base, wrapped by `driver`."""

    def decorate(cls: type[T]) -> type[T]:
        for name, member in vars(cls.__bases__[0]).items():
            if isinstance(member, call):
                setattr(cls, name, wraps(member.method)(driver(member.method)))
        return cls

    return decorate
