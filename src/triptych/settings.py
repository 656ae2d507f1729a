"""Every setting. Each is a flag, and a `TRIPTYCH_*` variable of the same name."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MIB = 2**20
LEAST_QUEUED_TOKENS = 65536
DEFAULT_MAX_PIXELS = 8192 * 8192
DEFAULT_PDF_DPI = 144
MOST_PDF_DPI = 2400
DEFAULT_MAX_LORAS = 16


def _split_commas(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _split_words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _check_origins(origins: list[str]) -> list[str]:
    """Origins are compared as text, so one in another form would silently never match."""
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*A-Z]+", origin):
            raise ValueError(f"{origin!r} is neither * nor like https://example.com:3000")
    return origins


def _as_host_patterns(names: list[str]) -> list[str]:
    """Spell host names as they are spelt on the wire. A URL would silently never match."""
    for name in names:
        if not re.fullmatch(r"\*|(\*\.)?[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]*", name):
            raise ValueError(f"{name!r} is not a host name, such as example.com or *.example.com")
    return [name.rstrip(".").encode("idna").decode().lower() for name in names]


CommaList = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]
HostPatterns = Annotated[CommaList, AfterValidator(_as_host_patterns)]
# A flag that may be repeated. Its variable holds the values as a shell would split them.
Repeated = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_words)]
RunnerChoice = Literal["auto", "generate", "pooling"]
Port = Annotated[int, Field(ge=0, le=65535)]


class Settings(BaseSettings):
    """The base of every group of settings. A field's docstring is its flag's help."""

    model_config = SettingsConfigDict(
        env_prefix="TRIPTYCH_", env_ignore_empty=True, use_attribute_docstrings=True
    )


class Limits(Settings):
    """The limits on the size of a request and of the queues, which every service enforces."""

    max_request_bytes: int = Field(256 * MIB, gt=0, lt=2**31)
    """The largest HTTP body, gRPC message or embedding file."""
    max_image_bytes: int = Field(32 * MIB, gt=0)
    """The largest image file."""
    max_image_pixels: int = Field(DEFAULT_MAX_PIXELS, gt=0)
    """The most pixels in one image or frame, both as it comes and as the model resizes it."""
    max_images: int = Field(32, ge=0)
    """The most images in one request. A document, a video or audio counts as one."""
    max_document_bytes: int = Field(128 * MIB, gt=0)
    """The largest PDF, or other file that is sent as a document."""
    max_pages: int = Field(100, gt=0)
    """The most pages that one request may read, of all its PDFs and TIFFs."""
    max_video_bytes: int = Field(128 * MIB, gt=0)
    """The largest video file."""
    max_video_seconds: float = Field(3600, gt=0, le=10**7)
    """The longest video."""
    max_video_frames: int = Field(768, gt=0)
    """The most frames that may be sampled from one video."""
    max_video_pixels: int = Field(2**28, gt=0)
    """The most pixels in all of one video's sampled frames, as the model resizes them."""
    max_audio_bytes: int = Field(32 * MIB, gt=0)
    """The largest audio file."""
    max_audio_seconds: float = Field(600, gt=0)
    """The longest audio that is decoded. The model may have a lower limit of its own."""
    media_timeout_seconds: float = Field(30, gt=0)
    """The processor time, on each thread, for one step of reading a PDF, a video or audio."""
    max_json_depth: int = Field(100, gt=0)
    """The deepest nesting in an HTTP body or a JSON schema."""
    max_json_items: int = Field(500_000, gt=0)
    """The most strings, brackets and commas in a body or a schema, or fields in a gRPC message."""
    max_format_bytes: int = Field(MIB, gt=0)
    """The largest JSON schema, regex or list of choices."""
    max_format_states: int = Field(250_000, gt=0)
    """The lexer states that a grammar may reach on a worker, for all of a request's answers."""
    max_format_seconds: float = Field(3, gt=0)
    """The processor time for compiling a grammar, and for checking an answer against a schema."""
    max_stop_strings: int = Field(64, ge=0)
    """The most stop strings in one request."""
    max_stop_characters: int = Field(1000, gt=0)
    """The longest stop string."""
    max_listed_tokens: int = Field(4096, ge=0)
    """The most entries in logit_bias, and in stop_token_ids."""
    max_logprobs: int = Field(20, ge=0)
    """The most alternatives to report for each token."""
    max_choices: int = Field(128, gt=0)
    """The largest n."""
    max_inputs: int = Field(2048, gt=0)
    """The most inputs to embed, documents to score or prompts to complete in one request."""
    max_response_tokens: int = Field(10_000_000, gt=0)
    """The most tokens in all of a request's answers, counting each alternative in logprobs."""
    max_queued_tokens: int | None = Field(None, gt=0)
    """The prompt tokens that may wait for each prefill worker. By default its pool, or 65536."""
    max_queued_bytes: int = Field(4096 * MIB, gt=0)
    """The memory that a service's images and their pixels take. More get RESOURCE_EXHAUSTED."""

    def queued_tokens(self, pool_tokens: int) -> int:
        """The limit on the prompt tokens that wait for a worker with a KV pool of this size."""
        return self.max_queued_tokens or max(pool_tokens, LEAST_QUEUED_TOKENS)


class MediaSettings(Limits):
    """The settings that say where images may be fetched from."""

    allowed_media_domains: HostPatterns = ["*"]
    """The only hosts that media URLs may lead to, such as *.example.com. none fetches no URL."""
    allowed_media_hosts: CommaList = []
    """Private networks and host names that media URLs may lead to, besides public ones."""
    allowed_media_path: Path | None = None
    """The folder whose files requests may name. By default they may name none."""
    fetch_timeout_seconds: float = Field(20, gt=0)
    """The longest that fetching one image URL may take."""
    max_redirects: int = Field(20, ge=0)
    """The most redirects that an image URL may follow."""


class ServiceSettings(Limits):
    """The settings that every service has: its model, its address, and how it admits callers."""

    model: str = DEFAULT_MODEL
    """A hub name or a folder, of a whole model or of a PEFT adapter."""
    revision: str | None = None
    """The model's branch, tag or commit on the hub. Give every service the same one."""
    max_model_len: int | None = Field(None, gt=0)
    """The most tokens in a prompt and its answer together. By default, the model's context."""
    runner: RunnerChoice = "auto"
    """pooling embeds or reranks; auto goes by the model's files. Give every service the same."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""
    drain_seconds: float = Field(30, ge=0)
    """How long requests in progress may go on after SIGTERM."""
    worker_token: str | None = None
    """The secret that workers demand of their callers. Give every service the same one."""
    secrets_folder: Path = Path("~/.cache/triptych/secrets")
    """Where a key or a token is kept that was made up because none was given."""
    tls_cert: Path | None = None
    """Serve TLS with this PEM certificate chain, and show it to workers."""
    tls_key: Path | None = None
    """The private key of --tls-cert."""
    tls_client_ca: Path | None = None
    """Mutual TLS: accept only callers whose certificate this authority signed."""


class NetworkSettings(ServiceSettings):
    """The settings of a service that runs by itself, and so may call workers over TLS."""

    no_worker_token: bool = False
    """Let workers that listen beyond loopback take calls from anyone."""
    worker_ca: Path | None = None
    """Call workers over TLS, and trust this authority."""
    worker_tls_name: str | None = None
    """The name in the workers' certificates. By default each must hold its own IP address."""
    unix_socket: Path | None = None
    """Also serve gRPC on this socket file, without TLS, for local health checks."""


class FrontSettings(MediaSettings, ServiceSettings):
    """The gateway's settings that `triptych up` has too."""

    served_model_name: Repeated = ()
    """What clients call the model, in place of --model. May be repeated."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    separate_reasoning: bool | None = None
    """Reasoning comes apart unless this is off. On, it also comes before structured output."""
    image_detail: Literal["auto", "low"] = "auto"
    """low reads an image as one tile, unless its request asks for high detail."""
    mm_processor_kwargs: str = ""
    """The processor's default options, as JSON such as {"max_pixels": 1000000}."""
    max_image_tokens: int | None = Field(None, gt=0)
    """The most tokens for one image or page. A larger one is read at a lower resolution."""
    pdf_dpi: int = Field(DEFAULT_PDF_DPI, gt=0, le=MOST_PDF_DPI)
    """The resolution at which a PDF's pages are rendered."""
    lora_modules: Repeated = ()
    """NAME=PATH: a LoRA adapter's folder or hub name, which a request's model may choose."""
    allowed_lora_path: Path | None = None
    """The folder from which an admin may load adapters at run time. By default there is none."""
    api_key: str | None = None
    """The bearer token that both fronts demand. Beyond loopback, one is made up by default."""
    api_keys: Path | None = None
    """A TOML file with each caller's key, models and limits. A change needs no restart."""
    no_api_key: bool = False
    """Listen beyond loopback without a key, open to anyone who can reach the ports."""
    allowed_hosts: HostPatterns = []
    """The domain names that HTTP callers may use, or *. With a key, any by default."""
    allowed_origins: Annotated[CommaList, AfterValidator(_check_origins)] = []
    """The origins whose web pages may call the HTTP API, with commas between, or * for all."""
    max_retries: int = Field(2, ge=0)
    """How many of one stage's workers may crash under a request before it is given up."""
    recovery_seconds: float = Field(120, ge=0)
    """How long a request waits for a lost stage or link to come back."""
    upload_timeout_seconds: float = Field(30, gt=0)
    """How long each MiB of an HTTP body may take to arrive."""
    gateway_workers: int = Field(1, gt=0, le=256)
    """How many processes share the gateway's ports and limits. Each can use one core."""
    http_port: Port = 8000
    """The port of the OpenAI-compatible API."""
    grpc_port: Port = 50051
    """The port of GatewayService."""

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert else "http"


class GatewaySettings(NetworkSettings, FrontSettings):
    """The settings of `triptych gateway`."""

    encoder_addresses: CommaList = ["127.0.0.1:50061"]
    """The encoders, as host:port with commas between. A name may resolve to many."""
    prefill_addresses: CommaList = ["127.0.0.1:50062"]
    """The prefill workers, likewise."""
    decode_addresses: CommaList = ["127.0.0.1:50063"]
    """The decode workers, likewise."""
    allowed_weights: CommaList = []
    """Other weights that may answer under this model's name: digests from `status`, or *."""
    published_host: str | None = None
    """In a container, the address that its ports are published on, if not the same as --host."""
    refuse_while_draining: bool = False
    """Refuse new requests after SIGTERM. Leave it off where a load balancer takes them away."""


class ComputeSettings(Settings):
    """The settings that say how a worker computes and moves tensors."""

    device: str = "auto"
    """cpu, cuda or cuda:N; auto is cuda when there is one. Workers take one each from a list."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto is bfloat16 on a GPU and float32 on a CPU."""
    quantization: Literal["int8"] | None = None
    """On a CPU, int8 keeps the linear layers in 8 bits: faster and smaller, but not exact."""
    fast_paths: bool = True
    """Use the faster kernels that match transformers' own layers when checked at start."""
    threads: int | None = Field(None, gt=0)
    """CPU threads for arithmetic. One for each core by default."""
    max_batch_tokens: int | None = Field(None, gt=0)
    """The most tokens in one forward pass. 8192 on a GPU; on a CPU 512, or 64 on an encoder."""
    lease_ttl_seconds: float = Field(120, gt=0)
    """How long a ticket lasts unless it is renewed."""
    transfer: Literal["write", "read"] = "write"
    """Whether a tensor's owner writes it or its consumer reads it. read is refused over TCP."""
    step_timeout_seconds: float = Field(600, ge=1)
    """A worker exits when one forward pass takes longer than this."""
    max_cpu_loras: int = Field(64, gt=0)
    """The adapters that a worker keeps in host memory. A gateway sends it any other again."""


class EmbeddingPoolSettings(Settings):
    """The size of the embedding pool, on encoders and prefill workers."""

    embedding_memory_fraction: float = Field(0.02, gt=0, lt=1)
    """The share of a GPU's memory for one worker's embedding pool."""
    embedding_pool_tokens: int | None = Field(None, gt=0)
    """The embedding pool's size, in place of the share. On a CPU, at most 32768 by default."""


class StoreSettings(Settings):
    """The settings of the encoders' embedding store on disk."""

    embedding_store: Path | None = None
    """A folder in which encoders share embeddings, and keep them across restarts."""
    embedding_store_bytes: int = Field(16 * 1024 * MIB, gt=0)
    """The most that the folder holds."""


BACKEND_REASON = "TRIPTYCH_BACKEND_REASON"  # a variable: why `--backend auto` chose as it did


class EngineSettings(Settings):
    """The settings of the back end that runs the language model."""

    backend: Literal["auto", "hf", "sglang"] = "auto"
    """What runs the language model. auto is SGLang on a GPU, if it is installed and serves it."""
    sglang_python: Path | None = None
    """The Python of the environment that has the sglang extra."""
    sglang_arg: Repeated = ()
    """An option of SGLang's engine, such as tp_size=2. May be repeated."""
    block_size: int = Field(16, gt=0)
    """Tokens in a KV block. Prefill and decode must agree."""
    kv_memory_fraction: float | None = Field(None, gt=0, lt=1)
    """The KV pool's share of a GPU's memory. By default what is free, or 0.2 if SGLang shares."""
    kv_pool_tokens: int | None = Field(None, gt=0)
    """The KV pool's size, in place of the share. On a CPU, at most 20480 by default."""
    max_batch_size: int = Field(256, gt=0)
    """The most sequences that run at once."""
    max_loras: int = Field(DEFAULT_MAX_LORAS, gt=0)
    """The most adapters on the device, and so in one step. Requests for others wait their turn."""
    enable_lora: bool = False
    """On SGLang, make room for adapters. `up` does so if it may have any, and HF always does."""
    max_lora_rank: int = Field(64, gt=0)
    """On SGLang, the highest rank that an adapter may have."""
    max_tail_tokens: int = Field(256, ge=0)
    """The most uncached tokens of text that decode reads itself, skipping prefill."""
    speculation: bool = True
    """Check drafts of several tokens in one step, where that is faster. It changes no answer."""
    stream_interval_seconds: float = Field(0.04, ge=0, le=1)
    """Tokens that come faster than this go out together; it doubles at 256 answers."""
    prompt_tokens_beside_answers: int | None = Field(None, gt=0)
    """The most prompt tokens in a step that answers wait for. 256 on a GPU, 24 on a CPU."""


class WorkerSettings(ComputeSettings, NetworkSettings):
    """The settings that every worker has."""

    port: Port
    advertise_host: str | None = None
    """The host to put in tickets. By default --host, or for 0.0.0.0 this host name's address."""
    allowed_peers: CommaList = ["127.0.0.0/8", "::1"]
    """The networks and host names whose tickets and rendezvous this worker accepts."""
    metrics_port: Port = 0
    """The port of Prometheus's /metrics; 0 takes a free one."""
    claims_folder: Path = Path("~/.cache/triptych/claims")
    """Where workers on one host agree on who takes which GPU, and how much of its memory."""
    nice: int = Field(0, ge=0, le=19)
    """Lowers this process's CPU priority."""
    cores_file: Path | None = None
    """Give CPU workers that share cores the same file, and decode slows while the others work."""


class EncoderSettings(StoreSettings, MediaSettings, EmbeddingPoolSettings, WorkerSettings):
    """The settings of `triptych encoder`."""

    port: Port = 50061
    """The gRPC port."""


class LanguageSettings(EngineSettings, WorkerSettings):
    """The settings that prefill and decode workers share."""


class PrefillSettings(EmbeddingPoolSettings, LanguageSettings):
    """The settings of `triptych prefill`."""

    port: Port = 50062
    """The gRPC port."""
    rendezvous_port: Port = 0
    """On SGLang, the port where decode workers meet this one; 0 takes a free one."""


class DecodeSettings(LanguageSettings):
    """The settings of `triptych decode`."""

    port: Port = 50063
    """The gRPC port."""


class CombinedSettings(PrefillSettings, EncoderSettings):
    """The settings of `triptych worker`, which serves several stages in one process."""

    stages: Literal["pd", "ep", "epd"] = "epd"
    """Which of encoder, prefill and decode this worker serves."""
