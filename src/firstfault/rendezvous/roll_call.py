"""Nodes that share a store agree on who takes part.

One node, the *chair*, keeps a *call* in the store. The others answer it with a card each. The chair turns away those
that do not fit, and when there are enough it adds the roster to the call. Calls and cards are written again and
again, so one that stops changing is that of a launcher that has gone.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from firstfault import log
from firstfault.cluster.channel import Channel
from firstfault.cluster.messages import Name, Node
from firstfault.cluster.stores import CountingStore
from firstfault.events.cluster import RendezvousFailed
from firstfault.rendezvous import roster
from firstfault.rendezvous.api import NotNeeded, RendezvousError, RendezvousParameters, Tell

_CALL = "call"
_STALE = 10.0  # seconds
_REJOIN_TIMEOUT = 900.0  # where the first wait has no limit: a node that was lost may never be started again


class Call(Struct, frozen=True, kw_only=True, omit_defaults=True):
    round: Name
    chair: Node
    state: RendezvousFailed
    time: float = 0.0
    refusals: dict[str, RendezvousFailed] = {}  # by part
    roster: tuple[Node, ...] = ()  # by node rank
    failed: bool = False  # the chair has given up
    over: bool = False  # the job has ended


class _Card(Struct, frozen=True):
    node: Node
    time: float


class _Guest(Struct):
    card: _Card
    came_at: float
    heard_at: float


class RollCall:
    def __init__(
        self, stores: Sequence[CountingStore], prefix: str, secret: bytes, parameters: RendezvousParameters
    ) -> None:
        """Of several stores, each is tried in turn until one holds this job's call."""
        self._stores, self._prefix, self._secret, self._parameters = list(stores), prefix, secret, parameters
        self._call: Call | None = None  # the last that this node chaired or was seated in
        self._guests: dict[str, _Guest] = {}
        self._slots = 0  # the highest that is taken

    @property
    def store(self) -> CountingStore:
        return self._stores[0]

    def move_to(self, *stores: CountingStore) -> None:
        self._stores = list(stores)

    def meet(self, me: Node, tell: Tell, *, may_chair: bool) -> Call:
        """Returns a call whose roster has this node. Raises RendezvousError or NotNeeded."""
        self._limit = self._parameters.timeout or (_REJOIN_TIMEOUT if me.attempt else math.inf)
        self._deadline = time.monotonic() + self._limit
        insists = may_chair and me.hosts_store  # whoever wrote to its store first, which may be a stray
        while True:
            if call := (None if insists else self._attend(me, tell, may_chair)) or self._chair(me, tell):
                self._call, self._guests, self._slots = call, {}, 0
                return call

    def read_call(self) -> Call | None:
        """Raises OSError, and RendezvousError if it is another job's."""
        (sealed,) = self._channel.sealed([_CALL])
        call = self._channel.unseal(_CALL, sealed, Call)
        if sealed and not call:
            raise RendezvousError(RendezvousFailed(obstacle="other-job", place=self.store.place))
        return call

    def keep_open(self) -> bool:
        """While the job runs, answer those that come late. True if a node waits that would fit."""
        assert self._call
        if (call := self._own_call()) and call.round != self._call.round:
            return True  # the others have begun to regroup
        seated = {node.part for node in self._call.roster}
        late = [guest.card.node for guest in self._read_cards(self._call) if guest.card.node.part not in seated]
        conflicts = {node.part: roster.conflict(replace(node, rank=None), self._call.chair) for node in late}
        refusals = {part: self._placed(conflict) for part, conflict in conflicts.items() if conflict}
        self._write(replace(self._call, refusals=refusals))
        return len(refusals) < len(late) and len(seated) < self._parameters.max_nodes

    def close(self) -> None:
        """Send home the nodes that stand by."""
        if self._call:
            with log.suppress(OSError):
                self._write(replace(self._call, over=True))

    @property
    def _channel(self) -> Channel:
        return Channel(self.store, self._prefix, self._secret)

    def _own_call(self) -> Call | None:
        return self._channel.get([_CALL], Call)[0]

    def _write(self, call: Call) -> None:
        self._channel.put(_CALL, replace(call, time=time.time()))

    def _placed(self, state: RendezvousFailed) -> RendezvousFailed:
        return replace(state, place=self.store.place)

    def _unreachable(self, error: OSError) -> RendezvousFailed:
        log.swallowed(error)
        return self._placed(RendezvousFailed(obstacle="unreachable", text=error.strerror or str(error)))

    def _pauses(self) -> Iterator[None]:
        """Short at first, for most nodes start together."""
        pause, longest = 0.01, min(max(0.25, self._parameters.max_nodes / 256), _STALE / 4)
        while True:
            yield
            time.sleep(pause := min(pause * 1.2, longest))

    def _attend(self, me: Node, tell: Tell, may_chair: bool) -> Call | None:
        """None if it falls to this node to be the chair."""
        seen: Call | None = None
        changed_at, answered, slot = time.monotonic(), "", 0
        state = self._placed(RendezvousFailed(obstacle="unreachable"))
        for _ in self._pauses():
            try:
                call = self._find_call()
                if call != seen:
                    seen, changed_at = call, time.monotonic()
                if call and call.round == answered and self._is_seated(me, call):
                    return call
                ended = not call or call.over or call.failed or (self._call and call.round == self._call.round)
                if may_chair and (ended or time.monotonic() - changed_at > _STALE):
                    return None
                if call and not ended:
                    if call.round != answered:
                        slot, answered = self.store.increment(f"{self._prefix}{call.round}/slots"), call.round
                    self._channel.put(f"{call.round}/{slot}", _Card(roster.seen_from(me, call.chair), time.time()))
                    if call.roster and self._parameters.spares:  # it may stand by for days
                        self._deadline = changed_at + self._limit
                state = call.state if call else state
            except OSError as error:
                state = self._unreachable(error)
                self._stores.append(self._stores.pop(0))
            tell(state)
            if time.monotonic() > self._deadline:
                break
        raise RendezvousError(state)

    def _find_call(self) -> Call | None:
        try:
            return self.read_call()
        except RendezvousError:
            if len(self._stores) == 1:
                raise
            raise ConnectionError("the launcher there belongs to another job") from None

    def _is_seated(self, me: Node, call: Call) -> bool:
        if any(node.part == me.part for node in call.roster):
            return True
        if call.over and self._parameters.spares:
            raise NotNeeded
        if refusal := call.state if call.failed else call.refusals.get(me.part):
            raise RendezvousError(refusal)
        return False

    def _chair(self, me: Node, tell: Tell) -> Call | None:
        """None if another node has made itself the chair since."""
        parameters, self._guests, self._slots = self._parameters, {}, 0
        call = Call(round=os.urandom(8).hex(), chair=me, state=self._placed(roster.absence([me], parameters)))
        opened, turned_away, own_mistake = False, "", None
        for _ in self._pauses():
            overdue = time.monotonic() > self._deadline
            try:
                if opened and not me.hosts_store and (found := self._own_call()) and found.round != call.round:
                    return None
                seated, refusals = self._seat(me, self._read_cards(call))
                for part, refusal in refusals.items():
                    turned_away = roster.why_turned_away(stray := self._guests[part].card.node, refusal)
                    own_mistake = refusal if roster.related([me, stray], parameters) else own_mistake
                state = replace(self._placed(roster.absence(seated, parameters)), turned_away=turned_away)
                call = replace(call, state=state, refusals=refusals)
                if len(seated) >= parameters.min_nodes and (overdue or self._is_complete(seated)):
                    full = replace(state, arrived=parameters.max_nodes, absent=(), turned_away="")
                    call = replace(call, state=full, roster=roster.finish(seated, parameters))
                elif overdue:
                    call = replace(call, state=own_mistake or state, failed=True)
                self._write(call)
                opened = True
            except OSError as error:
                call = replace(call, state=self._unreachable(error), roster=())
            if call.roster:
                return call
            if overdue:
                break
            tell(call.state)
        time.sleep(1.0 if self._guests else 0)  # for them to read why, before the store ends with us
        raise RendezvousError(call.state)

    def _is_complete(self, seated: Sequence[Node]) -> bool:
        if len(seated) == self._parameters.max_nodes:
            return True
        last = max([self._deadline - self._limit, *(guest.came_at for guest in self._guests.values())])
        return time.monotonic() - last >= max(self._parameters.last_call, 1.0)

    def _read_cards(self, call: Call) -> list[_Guest]:
        """Those that are still being written, in the order in which they came."""
        now, slots = time.monotonic(), range(1, 2 * self._slots + 9)
        for slot, card in zip(slots, self._channel.get([f"{call.round}/{slot}" for slot in slots], _Card), strict=True):
            if card:
                self._slots = max(self._slots, slot)
                guest = self._guests.setdefault(card.node.part, _Guest(card, now, now))
                if card.time > guest.card.time:
                    guest.card, guest.heard_at = card, now
        return [guest for guest in self._guests.values() if now - guest.heard_at < _STALE]

    def _seat(self, me: Node, guests: Sequence[_Guest]) -> tuple[list[Node], dict[str, RendezvousFailed]]:
        """Those of the last attempt come first, and then those that are known to be of this job."""

        def precedence(guest: _Guest) -> tuple[int, bool]:
            return -guest.card.node.attempt, not roster.related([me, guest.card.node], self._parameters)

        seated, refusals, now = [me], {}, time.monotonic()
        holders = {me.rank: _Guest(_Card(me, 0), now, math.inf)}
        for guest in sorted(guests, key=precedence):
            node = guest.card.node
            holder = holders.get(node.rank) if node.rank is not None else None
            if conflict := roster.conflict(node, me) or (holder and roster.conflict(node, holder.card.node)):
                # One that has not been heard from since may have died, and this be its replacement.
                if not holder or holder.heard_at >= guest.came_at:
                    refusals[node.part] = self._placed(conflict)
                elif holder.card.node in seated:
                    seated.remove(holder.card.node)
            elif len(seated) < self._parameters.max_nodes:
                seated.append(node)
                holders[node.rank] = guest
        return seated, refusals
