"""Prefill and decode on SGLang, which moves the KV itself between two calls that meet."""

import asyncio
import hashlib
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any

import sglang
from torch import Tensor

from triptych import v1 as pb
from triptych.errors import InvalidRequest, Mismatch, Unavailable
from triptych.models.digests import whole_fingerprint
from triptych.models.loading import load_skeleton
from triptych.models.weights.lora import LoraAdapter
from triptych.protocol.names import stage_name
from triptych.protocol.prompts import prompt_digest
from triptych.protocol.scopes import kv_scope
from triptych.rpc.addresses import check_allowed, free_port, is_loopback, join_address
from triptych.settings import LanguageSettings, PrefillSettings
from triptych.telemetry.requests import current_request
from triptych.telemetry.tracing import span
from triptych.workers.backends.backlog import EngineBacklog
from triptych.workers.backends.embeddings import EmbeddingInbox, needed_after
from triptych.workers.backends.interface import Divert, GenerationJob, token_message
from triptych.workers.backends.sglang.adapters import SglangAdapters, lora_arguments
from triptych.workers.backends.sglang.arguments import (
    FIXED,
    parse_arguments,
    set_variables,
)
from triptych.workers.backends.sglang.engine import SglangEngine
from triptych.workers.backends.sglang.load import engine_load, load_message
from triptych.workers.backends.sglang.local_rendezvous import LocalRendezvous, Stream
from triptych.workers.backends.sglang.media import image_data
from triptych.workers.backends.sglang.prompt_outputs import pooled_values, pooling_options
from triptych.workers.backends.sglang.sizes import check_engine_fits, context_margin, pool_arguments
from triptych.workers.backends.sglang.support import check_runs_on_sglang, config_overrides
from triptych.workers.backends.sglang.warm_up import EngineWarmUp
from triptych.workers.backends.sglang.weights import check_weights_are_whole
from triptych.workers.device import GPU_BATCH_TOKENS
from triptych.workers.worker import Worker

CONNECT_SECONDS = 6


class SglangBackend:
    """The back end that runs the language model on SGLang's engine.

    Without an inbox for embeddings, it can only decode.
    """

    def __init__(
        self, worker: Worker, settings: LanguageSettings, inbox: EmbeddingInbox | None
    ) -> None:
        check_runs_on_sglang(worker.checkpoint, settings.enable_lora)
        self._skeleton = load_skeleton(worker.checkpoint)
        check_weights_are_whole(worker.checkpoint, self._skeleton)
        options = parse_arguments(settings.sglang_arg)
        check_engine_fits(worker.checkpoint, self._skeleton, worker.device, options)
        self._worker = worker
        self._allowed_peers = settings.allowed_peers
        self._inbox = inbox
        self._backlog = EngineBacklog()
        self._rendezvous = None
        self._local_rendezvous = LocalRendezvous() if len(worker.roles) > 1 else None
        arguments = _engine_arguments(worker, settings, self._skeleton)
        arguments |= pool_arguments(worker.checkpoint, worker.device, settings, options)
        arguments |= lora_arguments(settings, worker.device.is_gpu)
        if isinstance(settings, PrefillSettings):
            port = settings.rendezvous_port or free_port(settings.host)
            self._rendezvous = pb.Rendezvous(host=worker.host, port=port)
            arguments["disaggregation_bootstrap_port"] = port
        set_variables(worker.host, is_loopback(settings.host), arguments["dtype"])
        arguments |= options
        self._engine = SglangEngine(worker.checkpoint, arguments)
        self._adapters = SglangAdapters(
            self._engine, self._skeleton, worker.device.dtype, settings, worker.server.tasks
        )
        worker.adapters.on_arrival = self._adapters.load
        self._step_tokens = worker.device.batch_tokens(on_cpu=GPU_BATCH_TOKENS)
        self.context_tokens = min(worker.checkpoint.context_tokens, self._engine.context_tokens)
        worker.server.tasks.spawn(self._engine.watch())
        worker.server.tasks.spawn(worker.watchdog.watch("SGLang engine", self._engine.activity))

    async def warm_up(self) -> None:
        pool = self._inbox.pool if self._inbox else None
        await EngineWarmUp(self._engine, self._worker.checkpoint, self._skeleton, pool).run()
        self._engine.zero_counters()

    def describe(self) -> pb.WorkerInfo:
        return pb.WorkerInfo(
            backend=pb.BACKEND_SGLANG,
            backend_version=sglang.__version__,
            capabilities=pb.Capabilities(
                max_context_tokens=self.context_tokens,
                max_image_tokens=self._inbox.pool.allocator.capacity if self._inbox else 0,
                pool_tokens=sum(load.max_total_num_tokens for load in self._engine.loads()),
                block_size_tokens=self._engine.page_size,
                step_tokens=self._step_tokens,
                handoff_kind=pb.HANDOFF_KIND_RENDEZVOUS,
                rendezvous=self._rendezvous,
            ),
            load=load_message(
                self._engine.loads(), self._engine.page_size, self._engine.preemptions
            ),
        )

    def backlogs(self) -> list[pb.Backlog]:
        return self._backlog.measure(engine_load(self._engine.loads()))

    def match_prefix(self, prompt: pb.Prompt) -> int:
        return 0  # SGLang looks into its cache only once it has the embeddings

    async def clear_cache(self) -> None:
        await self._engine.clear_cache()

    async def prefill(
        self,
        job: GenerationJob,
        segments: Sequence[pb.Segment],
        rendezvous: pb.Rendezvous | None,
        holder_id: str,
    ) -> pb.PrefillResponse:
        if self._rendezvous is None:
            raise Mismatch("this worker cannot prefill")
        own = self._rendezvous.host, self._rendezvous.port
        if rendezvous is None or (rendezvous.host, rendezvous.port) != own:
            raise InvalidRequest(
                f"the SGLang back end needs a rendezvous at this worker's {join_address(*own)}"
            )
        embeddings = await self._receive_embeddings(job, segments)
        with span("run prefill", {"triptych.tokens": len(job.prompt.token_ids)}):
            stream = self._generate(job, rendezvous, embeddings)
            if self._local_rendezvous:
                rendezvous_id = self._rendezvous_id(job, rendezvous)
                first = await self._local_rendezvous.give(rendezvous_id, stream)
            else:
                async with aclosing(stream):
                    first = await anext(stream)
        [token, *_], cached_tokens = first
        return pb.PrefillResponse(
            token=token_message(token),
            handoff=None if token.finish else pb.KvHandoff(rendezvous=rendezvous),
            cached_tokens=cached_tokens,
            work_seconds=current_request().work.seconds,
        )

    async def pool(self, job: GenerationJob, segments: Sequence[pb.Segment]) -> pb.PoolResponse:
        pooling = self._worker.checkpoint.pooling
        assert pooling
        embeddings = await self._receive_embeddings(job, segments)
        adapter = self._worker.adapters.find(job.prompt.adapter)  # held until it has been read
        with span("run prefill", {"triptych.tokens": len(job.prompt.token_ids)}):
            inputs = self._inputs(job, embeddings, adapter) | pooling_options(pooling)
            meta_info = await self._engine.read(job, **inputs)
        return pb.PoolResponse(
            values=pooled_values(pooling, meta_info),
            cached_tokens=meta_info.get("cached_tokens", 0),
            work_seconds=current_request().work.seconds,
        )

    async def _receive_embeddings(
        self, job: GenerationJob, segments: Sequence[pb.Segment]
    ) -> Tensor:
        if self._inbox is None:
            raise Mismatch("this worker cannot prefill")
        self._inbox.check(segments)
        needed_after(0, job.prompt, segments)  # raises if an image has no embeddings
        await self._inbox.wait_for(segments)
        # Copied out at once: embedding rows held while waiting for decode could deadlock the two
        # stages.
        pool = self._inbox.pool
        async with self._inbox.reserve_rows(segments) as rows:
            await self._inbox.fill(rows, segments)
            return await self._worker.device.run(lambda: pool.rows[rows].cpu())

    async def decode(
        self, job: GenerationJob, handoff: pb.KvHandoff, divert: Divert | None = None
    ) -> AsyncGenerator[pb.DecodeResponse]:
        if not handoff.HasField("rendezvous"):
            raise InvalidRequest(
                "the SGLang back end needs handoff.rendezvous, and takes no ticket"
            )
        rendezvous = handoff.rendezvous
        with span("run decode"), self._backlog.answering(job.transcript):
            stream = await self._decode_stream(job, rendezvous)
            async with aclosing(stream), AsyncExitStack() as answering:
                is_first = True
                async for tokens, _ in stream:
                    if is_first:  # from now on it is in every step
                        answering.enter_context(current_request().work.running())
                    if divert and not is_first and not tokens[-1].finish:
                        for token in tokens:
                            divert(token.id)
                    else:
                        yield pb.DecodeResponse(tokens=map(token_message, tokens))
                    is_first = False

    async def _decode_stream(self, job: GenerationJob, rendezvous: pb.Rendezvous) -> Stream:
        """The answer's stream, either from this worker's own prefill or from a remote one's KV."""
        address = join_address(rendezvous.host, rendezvous.port)
        if self._local_rendezvous and self._rendezvous:
            if address != join_address(self._rendezvous.host, self._rendezvous.port):
                raise Unavailable("this worker decodes only what it has prefilled itself")
            return self._local_rendezvous.take(self._rendezvous_id(job, rendezvous))
        check_allowed(address, self._allowed_peers)
        await _check_reachable(rendezvous)
        return self._generate(job, rendezvous, None, prefill_address=address)

    async def _generate(
        self,
        job: GenerationJob,
        rendezvous: pb.Rendezvous,
        embeddings: Tensor | None,
        prefill_address: str = "",
    ) -> Stream:
        bootstrap = {
            "bootstrap_host": rendezvous.host,
            "bootstrap_port": rendezvous.port,
            "bootstrap_room": self._rendezvous_id(job, rendezvous),
        }
        adapter = self._worker.adapters.find(job.prompt.adapter)  # held until the stream ends
        inputs = self._inputs(job, embeddings, adapter) | (
            {} if self._local_rendezvous else bootstrap
        )
        async with aclosing(self._engine.generate(job, prefill_address, **inputs)) as stream:
            async for output in stream:
                yield output

    def _inputs(
        self, job: GenerationJob, embeddings: Tensor | None, adapter: LoraAdapter | None
    ) -> dict[str, Any]:
        family = self._worker.checkpoint.family
        return {
            "image_data": image_data(job, embeddings, family, self._skeleton),
            "cache_salt": kv_scope(job.prompt).hex() or None,
            "lora_path": self._adapters.names.get(adapter) if adapter else None,
        }

    def _rendezvous_id(self, job: GenerationJob, rendezvous: pb.Rendezvous) -> int:
        """The number under which a prefill call and a decode call find each other.

        It covers the prompt and the model, so that calls which disagree never meet. SGLang checks
        neither.
        """
        digest = prompt_digest(job.prompt, job.generated)
        key = f"{rendezvous.room} {digest} {whole_fingerprint(self._worker.model)}"
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()) >> 1


async def _check_reachable(rendezvous: pb.Rendezvous) -> None:
    """Dial the prefill worker before SGLang does.

    SGLang would dial from its scheduler, and hold up every answer while the link is cut.
    """
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            _, connection = await asyncio.open_connection(rendezvous.host, rendezvous.port)
    except OSError:  # as is a timeout
        address = join_address(rendezvous.host, rendezvous.port)
        error = Unavailable(f"the rendezvous at {address} cannot be reached")
        raise error.with_peers(address) from None
    connection.close()


def _engine_arguments(worker: Worker, settings: LanguageSettings, skeleton: Any) -> dict[str, Any]:
    device, checkpoint = worker.device, worker.checkpoint
    hands_off = len(worker.roles) == 1 and not checkpoint.pooling
    return FIXED | {
        "model_path": str(checkpoint.weights_folder),
        "json_model_override_args": json.dumps(config_overrides(checkpoint, skeleton)),
        "dtype": str(device.dtype).removeprefix("torch."),
        "device": device.torch.type,
        "base_gpu_id": device.torch.index or 0,
        "host": settings.host,
        "disaggregation_mode": stage_name(worker.roles[0]) if hands_off else "null",
        "return_hidden_states_mode": "last" if checkpoint.task == "embed" else None,
        "disaggregation_decode_retraction_backup": "cpu_tensor",
        "context_length": checkpoint.context_tokens + context_margin(settings.block_size),
        "max_running_requests": settings.max_batch_size,
        "chunked_prefill_size": settings.max_batch_tokens,
        "page_size": settings.block_size,
        "sleep_on_idle": True,
        "enable_metrics": True,  # or it would not say when a prompt left its queue
        "watchdog_timeout": settings.step_timeout_seconds,
    }
