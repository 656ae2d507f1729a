"""How a service calls workers."""

import grpc

from triptych.rpc.calls import open_channel
from triptych.rpc.security import Metadata, Tls, bearer
from triptych.settings import NetworkSettings
from triptych.telemetry.requests import REQUEST_ID_HEADER, current_request_id
from triptych.telemetry.tracing import trace_metadata

# A cut link closes no connection. gRPC's own threads answer pings, however busy Python is.
KEEPALIVE = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 6000),
    ("grpc.http2.ping_timeout_ms", 6000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 6000),  # which is also the time allowed for connecting
]
# A stream's sender may be only a few tokens ahead. Further ones wait with it and go out together,
# so a reader that falls behind gets fewer, larger messages and catches up.
SHORT_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 32)]


class Dialer:
    """Opens channels to workers with this service's TLS settings, and signs each call."""

    def __init__(self, settings: NetworkSettings) -> None:
        self._token = bearer(settings.worker_token)
        self._tls = None
        if ca := settings.worker_ca:
            self._tls = Tls(ca, settings.tls_cert, settings.tls_key, settings.worker_tls_name)
            self._tls.credentials()  # so that a wrong file fails at start

    @property
    def uses_tls(self) -> bool:
        return self._tls is not None

    def channel(self, address: str, carries_tokens: bool = False) -> grpc.aio.Channel:
        options = KEEPALIVE + SHORT_WINDOW if carries_tokens else KEEPALIVE
        return open_channel(f"dns:///{address}", self._tls, options)

    def metadata(self) -> Metadata:
        """For every call: the token, the request's id and its trace."""
        return (*self._token, (REQUEST_ID_HEADER, current_request_id()), *trace_metadata())
