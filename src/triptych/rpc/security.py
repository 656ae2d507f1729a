"""Bearer tokens and TLS, for gRPC's servers and channels."""

import hmac
import os
from dataclasses import dataclass
from pathlib import Path

import grpc

from triptych.errors import StartupError

Metadata = tuple[tuple[str, str], ...]
File = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Tls:
    """A caller's TLS settings. Each file is PEM."""

    ca: File = None  # the authority to trust, in place of the public ones
    cert: File = None  # the caller's own, for mutual TLS
    key: File = None
    server_name: str | None = None  # the name in the server's certificate, if not its address

    def credentials(self) -> grpc.ChannelCredentials:
        if bool(self.cert) != bool(self.key):
            raise StartupError("a TLS certificate and its key must be given together")
        return grpc.ssl_channel_credentials(_read(self.ca), _read(self.key), _read(self.cert))

    def options(self) -> list[tuple[str, str]]:
        return [("grpc.ssl_target_name_override", self.server_name)] if self.server_name else []


def server_credentials(cert: File, key: File, client_ca: File) -> grpc.ServerCredentials | None:
    if not (cert or key or client_ca):
        return None
    chain, secret, authority = _read(cert), _read(key), _read(client_ca)
    if not (chain and secret):
        raise StartupError("TLS needs both --tls-cert and --tls-key")
    _check_pair(str(cert), str(key), authority)
    return grpc.ssl_server_credentials([(secret, chain)], authority, bool(client_ca))


def bearer(token: str | None) -> Metadata:
    if token and not (token.isascii() and token.isprintable() and token == token.strip()):
        raise StartupError("a key or token must be printable ASCII, with no space around it")
    return (("authorization", f"Bearer {token}"),) if token else ()


def token_in(header: str | bytes | None) -> bytes:
    """The bearer token of an `authorization` header; empty if it has none."""
    scheme, _, given = os.fsencode(header or "").partition(b" ")
    return given.strip() if scheme.lower() == b"bearer" else b""


def is_authorised(header: str | bytes | None, token: str | None) -> bool:
    return not token or hmac.compare_digest(token_in(header), token.encode())


def _read(file: File) -> bytes | None:
    try:
        content = Path(file).read_bytes() if file else None
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    if content is not None and b"-----BEGIN " not in content:
        raise StartupError(f"{file} is not a PEM file")
    return content


def _check_pair(cert: str, key: str, authority: bytes | None) -> None:
    """gRPC would only say that it cannot listen."""
    import ssl

    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert, key, password="")
        if authority:
            context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    except ssl.SSLError as error:
        raise StartupError(f"--tls-cert, --tls-key or --tls-client-ca is wrong: {error}") from None
