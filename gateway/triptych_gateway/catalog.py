"""The models that a request may name: the base model, and its adapters.

Gateways do not know each other. Each leaves a record of its run-time loads on every worker, and
reads the others' there.
"""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from triptych import v1 as pb
from triptych.errors import (
    Forbidden,
    InvalidRequest,
    NotFound,
    StartupError,
    TriptychError,
    Unavailable,
)
from triptych.protocol.adapter_records import AdapterRecords
from triptych.settings import FrontSettings
from triptych_gateway.callers.keys import CallerKeys
from triptych_gateway.fleet.adapter_files import (
    ServedAdapter,
    adapter_folder,
    allowed_folder,
    named_paths,
)
from triptych_gateway.fleet.fleet import Fleet
from triptych_gateway.fleet.needs import WorkerNeeds
from triptych_gateway.fleet.replica import REFRESH_SECONDS, Replica
from triptych_gateway.fleet.worker_client import WorkerClient

logger = logging.getLogger(__name__)

SYNC_SECONDS = 2
WORKERS_ASKED = 2  # before each request, since one may have just restarted and know nothing yet
MOST_NAME_CHARACTERS = 200
MOST_NAMES_SHOWN = 20


class ChosenModel(NamedTuple):
    """A name that is served, with its adapter unless it is the base model's."""

    name: str
    adapter: ServedAdapter | None = None


class ModelCatalog:
    """What is served, as the caller of the present request may see it."""

    def __init__(
        self,
        settings: FrontSettings,
        chat_templates: Collection[str],
        fleet: Fleet,
        keys: CallerKeys,
    ) -> None:
        self.base_names = list(settings.served_model_name or [settings.model])
        self._chat_templates = chat_templates
        self._fleet = fleet
        self._keys = keys
        self._allowed_path = settings.allowed_lora_path
        if self._allowed_path and keys.is_open:
            raise StartupError("--allowed-lora-path needs an admin's key: --api-key or --api-keys")
        self._records = AdapterRecords()
        self._loaded: dict[str, ServedAdapter] = {}  # those of the records that were read here
        self._reading = asyncio.Lock()
        self._changing = asyncio.Lock()
        self._fixed: dict[str, ServedAdapter] = {}
        for name, path in named_paths(settings.lora_modules).items():
            try:
                self._check_name(name)
                self._fixed[name] = ServedAdapter(name, adapter_folder(name, path), chat_templates)
            except InvalidRequest as error:
                raise StartupError(f"--lora-modules: {error}") from None

    @property
    def default_name(self) -> str:
        return (self._keys.current().models or self.base_names)[0]

    async def listing(self) -> list[pb.Adapter]:
        await self._sync(WORKERS_ASKED)
        digests = dict.fromkeys(self.base_names, "")
        digests |= {name: each.message.digest for name, each in self._fixed.items()}
        for name, record in sorted(self._records.items()):
            if record.digest:
                digests.setdefault(name, record.digest)
        return [
            pb.Adapter(name=name, digest=digests[name]) for name in filter(self._may_use, digests)
        ]

    async def choose(self, name: str | None) -> ChosenModel:
        name = name or self.default_name
        if self._may_use(name):
            if name in self.base_names:
                return ChosenModel(name)
            if adapter := self._fixed.get(name) or await self._find_loaded(name):
                if adapter.problem:
                    raise InvalidRequest(adapter.problem)
                return ChosenModel(name, adapter)
        # The same for one that is another caller's, whose name may be a customer's.
        served = [repr(each.name) for each in await self.listing()]
        served[MOST_NAMES_SHOWN:] = ["more in /v1/models"] if served[MOST_NAMES_SHOWN:] else []
        raise NotFound(f"model {name[:200]!r} is not served, only {', '.join(served) or 'others'}")

    async def load(self, name: str, path: str, replaces: bool) -> None:
        self._check_may_change(name)
        async with self._changing:
            adapter = await self._read(name, path)
            await self._sync()
            served = self._records.get(name, pb.AdapterRecord()).digest
            if served not in ("", adapter.message.digest) and not replaces:
                raise InvalidRequest(f"{name!r} is loaded already; unload it, or set load_inplace")
            await self._try_on_workers(adapter)
            await self._announce(name, path, adapter.message.digest)
            self._loaded[name] = adapter

    async def unload(self, name: str) -> None:
        self._check_may_change(name)
        async with self._changing:
            await self._sync()
            if not self._records.get(name, pb.AdapterRecord()).digest:
                raise NotFound(f"no adapter {name!r} is loaded")
            await self._announce(name, "", "")

    async def check_fixed(self) -> None:
        """Finds any of --lora-modules that does not fit the model, once there are workers."""
        for adapter in self._fixed.values():
            while self._fleet.problem():  # noqa: ASYNC110
                await asyncio.sleep(REFRESH_SECONDS)
            try:
                await self._try_on_workers(adapter)
            except InvalidRequest as error:
                adapter.problem = str(error)
                logger.error("%s", error)
            except TriptychError:  # its first request finds out instead
                pass

    async def keep_in_step(self) -> None:
        """Tells workers that join of the loads so far, and copies other gateways' loads."""
        failed: set[tuple[str, int]] = set()
        while self._allowed_path:
            await self._sync()
            for name, record in list(self._records.items()):
                try:
                    if (name, record.version) not in failed:
                        await self._open(record)
                except TriptychError as error:
                    failed.add((name, record.version))
                    logger.error("%s", error)
            await asyncio.sleep(REFRESH_SECONDS)

    def _may_use(self, name: str) -> bool:
        allowed = self._keys.current().models
        return allowed is None or name in allowed

    def _check_may_change(self, name: str) -> None:
        self._keys.check_admin()
        if not self._allowed_path:
            raise Forbidden("adapters are loaded at run time only from an --allowed-lora-path")
        self._check_name(name)

    def _check_name(self, name: str) -> None:
        if not (0 < len(name) <= MOST_NAME_CHARACTERS and name.isprintable()):
            raise InvalidRequest(f"a name must be 1 to {MOST_NAME_CHARACTERS} printable characters")
        if name in self.base_names or name in self._fixed:
            raise InvalidRequest(f"{name!r} names the base model, or one of --lora-modules")

    async def _find_loaded(self, name: str) -> ServedAdapter | None:
        await self._sync(WORKERS_ASKED)
        return await self._open(self._records.get(name, pb.AdapterRecord(name=name)))

    async def _open(self, record: pb.AdapterRecord) -> ServedAdapter | None:
        def our_copy() -> ServedAdapter | None:
            held = self._loaded.get(record.name)
            return held if held and held.message.digest == record.digest else None

        if not record.digest:
            self._loaded.pop(record.name, None)
            return None
        if adapter := our_copy():
            return adapter
        async with self._reading:
            adapter = our_copy() or await self._read(record.name, record.path)
            if adapter.message.digest != record.digest:
                raise InvalidRequest(
                    f"the files of the adapter {record.name!r} have changed since it was loaded; "
                    "load it again"
                )
            self._loaded[record.name] = adapter
        return adapter

    async def _read(self, name: str, path: str) -> ServedAdapter:
        assert self._allowed_path
        folder = await asyncio.to_thread(allowed_folder, path, self._allowed_path)
        return await asyncio.to_thread(ServedAdapter, name, folder, self._chat_templates)

    async def _try_on_workers(self, adapter: ServedAdapter) -> None:
        """On one of each stage, since a gateway does not know the model's shapes."""
        needs = WorkerNeeds(encoder=bool(adapter.message.encoder_digest))
        group = await self._fleet.wait_for_group(needs)
        for stage in group.needs.stages:
            replica = min(group.members(stage), key=lambda each: each.busyness)
            await WorkerClient.of(replica, adapter).check_adapter()

    async def _announce(self, name: str, path: str, digest: str) -> None:
        latest = max((each.version for each in self._records.values()), default=0)
        version = max(time.time_ns(), latest + 1)  # whatever another gateway's clock has said
        self._records.merge(
            [pb.AdapterRecord(name=name, path=path, digest=digest, version=version)]
        )
        if not await self._sync():
            raise Unavailable("no worker answers, so other gateways have yet to hear of the change")

    async def _sync(self, most_workers: int | None = None) -> bool:
        """Exchanges records with the least busy workers, or all. Returns whether any answered."""

        async def exchange(replica: Replica) -> bool:
            with suppress(TriptychError):
                ours = list(self._records.values())
                self._records.merge(
                    await WorkerClient.of(replica).sync_adapters(ours, SYNC_SECONDS)
                )
                return True
            return False

        if not self._allowed_path:
            return False
        healthy = {each.address: each for each in self._fleet.replicas() if not each.problem}
        asked = sorted(healthy.values(), key=lambda each: each.busyness)[:most_workers]
        return any(await asyncio.gather(*map(exchange, asked)))
