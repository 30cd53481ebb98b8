"""The policy for loading and unloading models. It does no I/O, and takes the time as an argument.

Requests are considered in the order of their arrival. One whose model does not fit picks the models that must leave.
Later requests for those wait behind it, so steady traffic cannot keep it out. Other models go on serving.
"""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field


class State(enum.Enum):
    UNLOADED = "unloaded"
    LOADING = "loading"
    LOADED = "loaded"
    UNLOADING = "unloading"


@dataclass(eq=False)
class Resident:
    """What the policy knows about a model."""

    device: str
    size_bytes: int
    state: State = State.UNLOADED
    holders: int = 0
    used_at: float = -math.inf  # when a request last began
    idle_since: float = 0.0
    keep_s: float = math.inf  # how long it stays while idle, if its room is not needed

    @property
    def leaves_at(self) -> float:
        return self.idle_since + self.keep_s if self.state is State.LOADED and not self.holders else math.inf


@dataclass(eq=False)
class Hold:
    """A request's claim on a model. Once it is granted, the model stays loaded until it is released."""

    model: Resident
    deadline: float  # for the load to begin
    is_granted: bool = False


@dataclass
class Decisions:
    granted: list[Hold] = field(default_factory=list)
    expired: list[Hold] = field(default_factory=list)
    to_load: list[Resident] = field(default_factory=list)
    to_unload: list[Resident] = field(default_factory=list)
    next_at: float = math.inf  # when to decide again, if nothing else happens


class Residency:
    """Call `decide` after each event, and carry out what it returns."""

    def __init__(self, models: list[Resident], budgets: Mapping[str, int]) -> None:
        self._models, self._budgets = models, budgets
        self.waiting: dict[Hold, None] = {}

    def try_load(self, model: Resident) -> bool:
        """Begins a load if there is room just now."""
        present = [each for each in self._models if each.device == model.device and each.state is not State.UNLOADED]
        if fits := sum(each.size_bytes for each in (*present, model)) <= self._budgets[model.device]:
            model.state = State.LOADING
        return fits

    def request(self, model: Resident, deadline: float) -> Hold:
        self.waiting[hold := Hold(model, deadline)] = None
        return hold

    def release(self, hold: Hold, now: float) -> None:
        """Ends a hold, whether it is granted, waiting or expired."""
        self.waiting.pop(hold, None)
        if hold.is_granted:
            hold.is_granted, hold.model.idle_since = False, now
            hold.model.holders -= 1

    def on_loaded(self, model: Resident, now: float) -> list[Hold]:
        """Grants all that waited for the model, ahead of their turn, so that each load serves as many as it can."""
        model.state, model.idle_since = State.LOADED, now
        return [self._grant(hold, now) for hold in self._waiting_for(model)]

    def on_load_failed(self, model: Resident) -> list[Hold]:
        """Returns the holds that fail with it."""
        self.on_unloaded(model)
        for hold in (failed := self._waiting_for(model)):
            del self.waiting[hold]
        return failed

    def on_unloaded(self, model: Resident) -> None:
        model.state = State.UNLOADED

    def decide(self, now: float) -> Decisions:
        decisions, leaving, arriving = Decisions(), set[Resident](), set[Resident]()
        for hold in list(self.waiting):
            model = hold.model
            if model.state is State.LOADED and model not in leaving:
                decisions.granted.append(self._grant(hold, now))
            elif model.state is not State.LOADING and hold.deadline <= now:
                decisions.expired.append(hold)
                del self.waiting[hold]
            elif model.state in (State.UNLOADED, State.UNLOADING) and model not in arriving:
                self._make_room(model, leaving, arriving, decisions)
        for model in self._models:
            if model.leaves_at <= now:
                self._unload(model, decisions)
        deadlines = [hold.deadline for hold in self.waiting if hold.model.state is not State.LOADING]
        decisions.next_at = min([*deadlines, *(model.leaves_at for model in self._models)], default=math.inf)
        return decisions

    def _make_room(
        self, model: Resident, leaving: set[Resident], arriving: set[Resident], decisions: Decisions
    ) -> None:
        """Earlier requests wait for `leaving` to go, and have been promised the room for `arriving`."""
        peers = [each for each in self._models if each.device == model.device]
        present = [each for each in peers if each.state in (State.LOADING, State.LOADED) and each not in leaving]
        promised = sum(each.size_bytes for each in peers if each in arriving or each in present)
        victims = _victims(present, promised + model.size_bytes - self._budgets[model.device])
        if victims is None:
            return
        if not victims and model.state is State.UNLOADED and self.try_load(model):
            decisions.to_load.append(model)
            return
        arriving.add(model)
        leaving.update(victims)
        if not any(map(_is_busy, victims)):  # until then the request may give up, and none needs to go
            for victim in victims:
                self._unload(victim, decisions)

    def _waiting_for(self, model: Resident) -> list[Hold]:
        return [hold for hold in self.waiting if hold.model is model]

    def _grant(self, hold: Hold, now: float) -> Hold:
        del self.waiting[hold]
        hold.is_granted, hold.model.used_at = True, now
        hold.model.holders += 1
        return hold

    def _unload(self, model: Resident, decisions: Decisions) -> None:
        model.state, model.keep_s = State.UNLOADING, math.inf
        decisions.to_unload.append(model)


def _is_busy(model: Resident) -> bool:
    return bool(model.holders) or model.state is State.LOADING


def _victims(present: list[Resident], missing_bytes: int) -> list[Resident] | None:
    """Picks models that free enough: idle before busy ones, the longest unused first, and none that is not needed."""
    victims = sorted(present, key=lambda model: (_is_busy(model), model.used_at))
    if (excess := sum(model.size_bytes for model in victims) - missing_bytes) < 0:
        return None
    for model in victims[::-1]:
        if model.size_bytes <= excess:
            victims.remove(model)
            excess -= model.size_bytes
    return victims
