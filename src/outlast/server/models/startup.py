"""Starts a server's models."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import cast

from outlast.api.resolving import settings
from outlast.common import checks, machine
from outlast.common.errors import EngineDeadError, OutlastError
from outlast.common.ipc.footprint import Footprint
from outlast.common.logs import configure_logging, gib, logger
from outlast.engine.core import Engine
from outlast.frontend.settings import Settings
from outlast.server.models import footprints
from outlast.server.models.loader import Loader, Slot
from outlast.server.models.model import Model
from outlast.server.models.on_demand import OnDemandWorker
from outlast.server.options import Listed, ServerOptions
from outlast.server.state import ServerState
from outlast.stored.database import Database

_DEFAULT_BUDGET = 0.8  # of the available memory. The rest is for the tokenizers, open requests and other programs


def model_of(engine: Engine, listed: Listed) -> Model:
    model = Model(engine, listed.options, listed.args.served_model_name)
    for name, path in listed.adapters:
        model.add_adapter(name, path)
    return model


def check_names(models: list[Listed]) -> None:
    """Refuses a name that two models have, since a request could reach only one of them."""
    taken = set[str]()
    for listed in models:
        adapters = (name for name, _ in listed.adapters)
        own = {name.removesuffix(":latest") for name in (*listed.names, *adapters)}
        if shared := own & taken:
            rule = "different for each model and adapter: give each its own in the `models` of --config"
            checks.refuse("served_model_name", rule, min(shared))
        taken |= own


@dataclasses.dataclass
class _Sized:
    listed: Listed
    settings: Settings
    footprint: Footprint


@contextlib.contextmanager
def several_models(models: list[Listed], options: ServerOptions, database: Database) -> Iterator[ServerState]:
    """Downloads and sizes every model, and loads those that fit. It fails only if no model can be served."""
    configure_logging()
    budget = options.memory_budget_bytes or int(_DEFAULT_BUDGET * machine.available_memory_bytes())
    failures: dict[str, str] = {}
    sized, served, slots = list[_Sized](), list[Model](), list[Slot]()
    for listed in models:
        with _noting_failure(listed, failures):
            sized.append(_size(listed, budget))
    budgets = _budgets(sized)
    shares = {device: iter(_shares(sized, device, size)) for device, size in budgets.items()}
    with contextlib.ExitStack() as engines:
        for each in sized:
            with _noting_failure(each.listed, failures), contextlib.ExitStack() as on_failure:
                _shrink(each, next(shares[each.footprint.device]))
                name, needs = each.listed.names[0], each.footprint
                engine = on_failure.enter_context(Engine(each.settings, functools.partial(OnDemandWorker, name)))
                served.append(model_of(engine, each.listed))
                worker = cast(OnDemandWorker, engine.executor)
                slots.append(Slot(needs.device, needs.total_bytes, name=name, worker=worker))
                logger.info("%s takes up to %s of %s.", name, gib(needs.total_bytes), gib(budgets[needs.device]))
                engines.push(on_failure.pop_all())
        names = [listed.names[0] for listed in models]
        for model in served:
            model.displaces = next(
                (failures[name] for name in names[: names.index(model.name)] if name in failures), None
            )
        loader = Loader(slots, budgets, options.max_load_wait)
        loader.preload()
        if all(slot.failure for slot in slots):
            raise EngineDeadError("None of the models can be served. The log says why.")
        yield ServerState(served, options, loader, failures, database)


@contextlib.contextmanager
def _noting_failure(listed: Listed, failures: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's files can make a library raise anything
        message = f"The model `{listed.names[0]}` is not served until the server is restarted. {error}"
        logger.error("%s", message, exc_info=not isinstance(error, OutlastError))
        failures |= dict.fromkeys(listed.names, message)


def _size(listed: Listed, budget_bytes: int) -> _Sized:
    resolved = settings.resolve(listed.args, budget_bytes=budget_bytes)
    return _Sized(listed, resolved, footprints.measure(resolved.worker))


def _budgets(sized: list[_Sized]) -> dict[str, int]:
    ascending = sorted((each.footprint for each in sized), key=lambda footprint: footprint.device_bytes)
    return {footprint.device: footprint.device_bytes for footprint in ascending}


def _shares(sized: list[_Sized], device: str, budget_bytes: int) -> list[float]:
    return footprints.cache_shares([each.footprint for each in sized if each.footprint.device == device], budget_bytes)


def _shrink(each: _Sized, share: float) -> None:
    if share < 1:
        worker = footprints.with_cache_share(each.settings.worker, each.footprint, share)
        each.settings, each.footprint = dataclasses.replace(each.settings, worker=worker), footprints.measure(worker)
