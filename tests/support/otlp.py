"""An OTLP receiver that stores spans: `python -m tests.support.otlp PROTOCOL HOST PORT FILE`."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc


def read_spans(file, trace_id=None):
    *lines, _ = file.read_text().split("\n") if file.exists() else [""]
    return [span for span in map(json.loads, lines) if trace_id in (None, span["trace"])]


def _attributes(holder):
    return {each.key: next(iter(MessageToDict(each.value).values())) for each in holder.attributes}


def _store(request, file):
    with file.open("a") as lines:
        for resource in request.resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                record = {
                    "service": _attributes(resource.resource)["service.name"],
                    "name": span.name,
                    "trace": span.trace_id.hex(),
                    "id": span.span_id.hex(),
                    "parent": span.parent_span_id.hex(),
                    "failed": span.status.code == span.status.STATUS_CODE_ERROR,
                    "attributes": _attributes(span),
                    "everything": str(span),
                }
                print(json.dumps(record), file=lines)


def _serve_grpc(host, port, file):
    class Receiver(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            _store(request, file)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
    print(server.add_insecure_port(f"{host}:{port}"), flush=True)
    server.start()
    server.wait_for_termination()


def _serve_http(host, port, file):
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            _store(otlp.ExportTraceServiceRequest.FromString(body), file)
            self.send_response_only(200)
            self.end_headers()

    server = HTTPServer((host, int(port)), Receiver)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    protocol, host, port, file = sys.argv[1:]
    {"grpc": _serve_grpc, "http": _serve_http}[protocol](host, port, Path(file))
