"""`wrap`: a proxy that is called like the user's pipeline, and routes by the speaker's age."""

import copy
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, SupportsIndex

import wrapt

from agerouter.integrations.base import get_entry_point
from agerouter.integrations.dispatch import Dispatcher, WrapOptions
from agerouter.pipeline.router import Router
from agerouter.types.age import AgeGroup
from agerouter.types.decision import Decision
from agerouter.types.options import TranscribeOptions
from agerouter.types.span import SAMPLE_RATE


def wrap(
    model: Any,
    *,
    child: Any = None,
    elderly: Any = None,
    turns: bool = False,
    languages: Iterable[str] | str | None = None,
    on_decision: Callable[[Decision], object] | None = None,
    sample_rate: float = SAMPLE_RATE,
    bundle: str | Path | None = None,
    **classifier_options: Any,
) -> Any:
    """Return a proxy for `model` that routes children's and elderly speech to other models.

    Args:
        model: The host: a loaded model, a pipeline or a function that takes audio.
        child: The model for children: a router from `load`, a model that is called like `model`,
            or a function without arguments that loads either on first use.
        elderly: The model for elderly speakers, in the same forms.
        turns: Whether to split a conversation between the models, merge their results, and add
            the speaker to each segment and word.
        languages: The only languages that are routed to `child` and `elderly`, if they are the
            user's own models. By default any.
        on_decision: Called with each `Decision`.
        sample_rate: The rate in Hz of arrays, if the call states none.
        bundle: The bundle that supplies the classifier.
        **classifier_options: `classifier`, `groups`, `device` and `base_model`, as for `load`.

    Returns:
        A proxy with the attributes and result types of `model`, and with `last_decision` and
        `last_decisions`.

    Raises:
        AgeRouterError: If a model cannot be called, or if `turns` or a router is given with a
            host whose result type is unknown.
        BundleError: If a router has no enabled route for its group.
    """
    get_entry_point(model)
    models = {}
    if child is not None:
        models[AgeGroup.CHILD] = child
    if elderly is not None:
        models[AgeGroup.ELDERLY] = elderly
    if isinstance(languages, str):
        languages = [languages]
    wrap_options = WrapOptions(
        models=models,
        turns=turns,
        languages=list(languages or []),
        on_decision=on_decision,
        sample_rate=sample_rate,
        bundle=bundle,
        classifier_options=classifier_options,
    )
    return _create_proxy(model, wrap_options)


def _create_proxy(host: Any, wrap_options: WrapOptions) -> "_HostProxy":
    proxy_class = _ModelProxy if hasattr(host, "transcribe") else _FunctionProxy
    return proxy_class(host, Dispatcher(host, wrap_options))


class _HostProxy(wrapt.ObjectProxy):
    """The proxy stores the attributes that start with `_self_`, and the host all others."""

    def __init__(self, host: Any, dispatcher: Dispatcher) -> None:
        super().__init__(host)
        self._self_dispatcher = dispatcher

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _create_proxy, (self.__wrapped__, self._self_dispatcher.wrap_options)

    def __copy__(self) -> Any:
        return _create_proxy(copy.copy(self.__wrapped__), self._self_dispatcher.wrap_options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Copy the user's models. Copies share `on_decision`, and routers, which are stateless."""
        wrap_options = self._self_dispatcher.wrap_options
        models = {
            group: model if isinstance(model, Router) else copy.deepcopy(model, memo)
            for group, model in wrap_options.models.items()
        }
        host = copy.deepcopy(self.__wrapped__, memo)
        return _create_proxy(host, wrap_options._replace(models=models))

    @property
    def last_decisions(self) -> list[Decision]:
        """The decisions of this thread's latest call: one for each input, or each part of one."""
        return self._self_dispatcher.last_decisions

    @property
    def last_decision(self) -> Decision | None:
        """The last of `last_decisions`, or None before this thread's first call."""
        decisions = self.last_decisions
        return decisions[-1] if decisions else None

    def as_router(self, options: Mapping[str, Any]) -> tuple[Router, TranscribeOptions]:
        """Return a router with the same decisions and models, and its options, for `evaluate`.

        Args:
            options: The keyword arguments for each call to a model.
        """
        return self._self_dispatcher.create_evaluation_router(dict(options))


class _ModelProxy(_HostProxy):
    """Routes `transcribe`. Calling the host itself, as a torch module, is not routed."""

    def transcribe(self, *args: Any, **kwargs: Any) -> Any:
        return self._self_dispatcher.dispatch_call(args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


class _FunctionProxy(_HostProxy):
    """Routes calls to the host itself."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._self_dispatcher.dispatch_call(args, kwargs)
