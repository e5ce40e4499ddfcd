"""Which models are in memory: loaded on demand, and unloaded when idle or in another's way.

All of this runs on the event loop, and hands the slow parts to threads. One model is loaded or
unloaded at a time, while the others go on answering. A model in use is never unloaded.
"""

import asyncio
import gc
import logging
import math
import sys
import time
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

from blockdraft.amounts import size_text
from blockdraft.api.loading import Model
from blockdraft.api.options import Options
from blockdraft.backends.memory import require_room
from blockdraft.engine.prefix_folder import PrefixFolder
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.errors import BlockdraftError
from blockdraft.formats.stores import Stored
from blockdraft.serving.catalog import Catalog
from blockdraft.serving.errors import ApiError
from blockdraft.serving.limits import Limits
from blockdraft.serving.metrics import Metrics
from blockdraft.serving.served import Served
from blockdraft.system import available_memory, return_freed_memory, used_memory
from blockdraft.text.grammar import forget_vocabularies

logger = logging.getLogger(__name__)

# A model is given room for its weights, and so much more for its drafters and caches.
_SPARE_SHARE, _SPARE_BYTES = 0.5, 1 << 30
_COLLECTIONS = 20  # A model's last request may take a moment to let go of it.


@dataclass(eq=False)
class Resident:
    """A model that is loaded, or that requests are waiting for."""

    stored: Stored
    keep_alive: float
    served: Served | None = None
    loading: asyncio.Task[None] | None = None
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)
    released: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.users else time.monotonic() - self.last_used)


class Library:
    """Without the stores, it is a library of one model, which stays."""

    def __init__(
        self,
        catalog: Catalog,
        load: Callable[[Stored], tuple[Model, Proposer]],
        limits: Limits,
        defaults: Options | None = None,
        prefix_folder: PrefixFolder | None = None,
    ) -> None:
        self.catalog, self.limits, self.metrics = catalog, limits, Metrics()
        self.started = int(time.time())
        self._load, self._defaults, self._prefix_folder = load, defaults or {}, prefix_folder
        self._residents: dict[Stored, Resident] = {}
        self._turn, self._released = asyncio.Lock(), asyncio.Event()
        self._idle_seconds = limits.idle_seconds if catalog.has_stores else math.inf
        if default := catalog.default:  # At once, so that a fault in it stops the start.
            self._residents[default] = Resident(default, self._idle_seconds, self._serve(default))

    @property
    def loaded(self) -> list[Resident]:
        return [resident for resident in [*self._residents.values()] if resident.served]

    @property
    def stalled(self) -> bool:
        return any(x.served and x.served.worker.stalled for x in self.loaded)

    def served(self, model: Stored) -> Served | None:
        return resident.served if (resident := self._residents.get(model)) else None

    def context(self, model: Stored) -> int:
        """Until it is loaded, this leaves out that memory may shorten it."""
        if served := self.served(model):
            return served.planner.context
        lengths = self.catalog.details(model).context, self.limits.context
        return min(filter(None, lengths), default=0)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        janitor = asyncio.create_task(self._expire())
        yield
        janitor.cancel()
        for resident in self.loaded:
            assert resident.served
            resident.served.close()

    @asynccontextmanager
    async def use(self, model: Stored, keep_alive: float | None = None) -> AsyncIterator[Served]:
        """`keep_alive` holds until another request gives one."""
        resident = self._resident(model)
        if keep_alive is not None and self.catalog.has_stores:
            resident.keep_alive = keep_alive
        resident.users += 1
        try:
            if resident.loading:
                await asyncio.shield(resident.loading)
            assert resident.served
            yield resident.served
        finally:
            resident.users, resident.last_used = resident.users - 1, time.monotonic()
            resident.released.set()
            self._released.set()

    async def dismiss(self, model: Stored) -> None:
        """Unload it now, or once its requests have ended."""
        if self.catalog.has_stores and (resident := self._residents.get(model)):
            resident.keep_alive = 0
            await self._unload_expired()

    def _resident(self, model: Stored) -> Resident:
        waiting = sum(x.users for x in self._residents.values() if not x.served)
        if not self.served(model) and waiting > self.limits.waiting:
            raise ApiError(429, "too many requests are waiting for a model; try again shortly")
        if not (resident := self._residents.get(model)):
            resident = self._residents[model] = Resident(model, self._idle_seconds)
            resident.loading = asyncio.create_task(self._bring_in(resident))
        return resident

    async def _bring_in(self, resident: Resident) -> None:
        model, name = resident.stored, self.catalog.name(resident.stored)
        async with self._turn:
            try:
                await self._make_room(model)
                resident.served = await asyncio.to_thread(self._serve, model)
                return
            except (BlockdraftError, OSError) as error:
                logger.warning("cannot load %s: %s", name, error)
                fault = ApiError(500, f"cannot load {name}: {error}")
            except Exception as error:
                logger.exception("cannot load %s", name)
                fault = ApiError.of(error)
            del self._residents[model]
            await asyncio.to_thread(_reclaim, lambda: None)  # What was loaded before the fault.
        raise fault

    def _serve(self, stored: Stored) -> Served:
        logger.info("loading %s", stored.name)
        model, proposer = self._load(stored)
        model = replace(model, alias=self.catalog.name(stored))
        folder = self._prefix_folder
        if folder and self.catalog.has_stores and model.target.backend != "native":
            logger.warning("%s runs in PyTorch, so its prefixes are not saved", stored.name)
            folder = None
        return Served(model, proposer, self.limits, self._defaults, self.metrics, folder)

    async def _make_room(self, model: Stored) -> None:
        """Idle models go first, then those that have to finish their answers."""
        weights = (await asyncio.to_thread(self.catalog.details, model)).memory
        require_room(model.name, weights, available_memory() + used_memory())
        for resident in self.loaded:
            if resident.stored.name == model.name:
                await self._unload(resident, "which has changed")
        while len(self.loaded) >= self.limits.models or self._lacks_room(weights):
            oldest = min(self.loaded, key=lambda x: (x.users > 0, x.last_used))
            await self._unload(oldest, f"to make room for {self.catalog.name(model)}")

    def _lacks_room(self, weights: int) -> bool:
        """Beside the loaded models, which may be on a GPU."""
        wanted = weights * (1 + _SPARE_SHARE) + _SPARE_BYTES
        targets = (x.served.model.target for x in self.loaded if x.served)
        return any(target.available_memory() < wanted for target in targets)

    async def _expire(self) -> None:
        while True:
            self._released.clear()
            await self._unload_expired()
            left = min((x.seconds_left for x in self.loaded if not x.users), default=math.inf)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._released.wait(), None if left == math.inf else left)

    async def _unload_expired(self) -> None:
        async with self._turn:
            for resident in self.loaded:
                if not resident.users and resident.seconds_left <= 0:
                    await self._unload(resident, "which was idle")

    async def _unload(self, resident: Resident, why: str) -> None:
        del self._residents[resident.stored]  # Later requests for it wait their turn to load it.
        while resident.users:
            resident.released.clear()
            await resident.released.wait()
        assert resident.served
        target = weakref.ref(resident.served.model.target)
        await asyncio.to_thread(resident.served.close)
        resident.served = None
        await asyncio.to_thread(_reclaim, target)
        name = self.catalog.name(resident.stored)
        logger.info("unloaded %s, %s; %s in use", name, why, size_text(used_memory()))


def _reclaim(remains: Callable[[], object]) -> None:
    forget_vocabularies()
    for _ in range(_COLLECTIONS):
        gc.collect()
        if remains() is None:
            break
        time.sleep(0.05)
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    return_freed_memory()
