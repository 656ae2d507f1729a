"""The state of a stack as plain data: the body of `/status`."""

from typing import Any

from triptych import v1 as pb
from triptych.protocol.names import stage_name


def adapted_fingerprint(system_fingerprint: str, adapter_digest: str) -> str:
    """An answer's, from the base model's and from the digest of its adapter, if it has one."""
    return f"{system_fingerprint}_{adapter_digest[:12]}" if adapter_digest else system_fingerprint


def status_document(status: pb.StatusResponse) -> dict[str, Any]:
    recipe = status.page_recipe
    return {
        "model": status.model,
        "models": {each.name: each.digest or None for each in status.models},
        "task": status.task,
        "ready": status.ready,
        "problem": status.problem or None,
        "system_fingerprints": list(status.system_fingerprints),
        "page_recipe": {"prompt": recipe.prompt, "dpi": recipe.dpi, "format": recipe.format},
        "workers": [_worker(worker) for worker in status.workers],
    }


def _worker(worker: pb.WorkerStatus) -> dict[str, Any]:
    info, load = worker.info, worker.info.load
    # A combined worker is listed once for each role, and each has its own requests.
    requests = next(
        (each for each in load.requests if each.stage == worker.role), pb.StageRequests()
    )
    backlog = next((each for each in load.backlogs if each.stage == worker.role), pb.Backlog())
    rate = backlog.tokens_per_second
    return {
        "role": stage_name(worker.role),
        "address": worker.address,
        "pid": info.pid or None,
        "healthy": worker.healthy,
        "problem": worker.problem or None,
        "device": info.device or None,
        "fingerprint": info.model.fingerprint or None,
        "weights": info.model.whole_weights_digest or None,
        "metrics_address": info.metrics_address or None,
        "fast_paths": {
            path.name: {"in_use": path.in_use, "problem": path.problem or None}
            for path in info.fast_paths
        },
        "active_requests": requests.active,
        "waiting_requests": requests.waiting,
        "backlog_seconds": round(backlog.tokens / rate, 1) if rate else None,
        "adapters": len(info.adapters),
        "leases": load.leases,
        "tiles_encoded": load.tiles_encoded if worker.role == pb.STAGE_ENCODER else 0,
        "store_hits": load.store_hits if worker.role == pb.STAGE_ENCODER else 0,
        "batches": load.batches,
        "tokens_computed": load.tokens_computed,
        "rows_received": load.rows_received,
        "preemptions": load.preemptions,
        "pools": {
            pool.name: {
                "used_rows": pool.used_rows,
                "total_rows": pool.total_rows,
                "stranded_rows": pool.stranded_rows,
                "cached_rows": pool.cached_rows,
            }
            for pool in load.pools
        },
    }
