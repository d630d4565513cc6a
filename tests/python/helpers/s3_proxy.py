"""Stands between paramd and a real S3 server, to watch requests and to cause faults."""

import contextlib
import hashlib
import http.client
import http.server
import re
import ssl
import threading
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from bench.s3_server import REGION


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()
    is_cut_short: bool = False


def error(status, code, **headers):
    body = f"<Error><Code>{code}</Code><Message>It is staged.</Message></Error>"
    return Reply(status, body.encode(), tuple((k.replace("_", "-"), v) for k, v in headers.items()))


class Request(NamedTuple):
    method: str
    target: str
    headers: dict  # The names are in lower case.
    body: bytes

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))


@contextlib.contextmanager
def serving(answer, certificates=None):
    """Gives the URL of a server on loopback. If `answer` returns None, it hangs up."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def serve(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            reply = answer(Request(self.command, self.path, headers, body))
            self.close_connection = reply is None or reply.is_cut_short
            if reply is None:
                return
            self.send_response_only(reply.status)
            for name, value in ({"content-length": len(reply.body)} | dict(reply.headers)).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(reply.body[: len(reply.body) // (1 + reply.is_cut_short)])

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        if certificates is not None:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates / "tls.crt", certificates / "tls.key")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"{'https' if certificates else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Proxy:
    """It checks each signature with AWS's own library, and signs anew for the server."""

    def __init__(self, server):
        self._server = server
        self.keys = {server.key_id: Credentials(server.key_id, server.secret)}
        self.requests = []
        self.rule = lambda request: self.forward(request)

    def __call__(self, request):
        self.requests.append(request._replace(body=len(request.body)))
        return (
            self.rule(request) if self._is_signed(request) else error(403, "SignatureDoesNotMatch")
        )

    def _is_signed(self, request):
        fields = dict(re.findall(r"(\w+)=([^, ]+)", request.headers["authorization"]))
        keys, names = self.keys.get(fields["Credential"].split("/")[0]), fields["SignedHeaders"]
        if keys is None or keys.token != request.headers.get("x-amz-security-token"):
            return False
        hashes = ("UNSIGNED-PAYLOAD", hashlib.sha256(request.body).hexdigest())
        signed = {name: request.headers[name] for name in names.split(";")}
        aws = AWSRequest(request.method, f"http://{signed['host']}{request.target}", signed)
        aws.context["timestamp"] = signed["x-amz-date"]
        signer = S3SigV4Auth(keys, "s3", REGION)
        text = signer.string_to_sign(aws, signer.canonical_request(aws))
        is_whole = all(name in signed for name in request.headers if name.startswith("x-amz-"))
        is_whole &= signed["x-amz-content-sha256"] in hashes
        return is_whole and signer.signature(text, aws) == fields["Signature"]

    def forward(self, request):
        kept = request.headers.keys() & {"content-type", "if-match", "if-none-match", "range"}
        headers = {name: request.headers[name] for name in kept}
        aws = AWSRequest(request.method, self._server.url + request.target, headers, request.body)
        S3SigV4Auth(self.keys[self._server.key_id], "s3", REGION).add_auth(aws)
        with contextlib.closing(http.client.HTTPConnection(urlsplit(aws.url).netloc)) as server:
            server.request(request.method, request.target, request.body, dict(aws.headers))
            reply = server.getresponse()
            wanted = ("content-length", "etag", "last-modified")
            headers = tuple((name, reply.headers[name]) for name in wanted if name in reply.headers)
            return Reply(reply.status, reply.read(), headers)
