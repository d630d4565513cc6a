"""Stands in for cluster DNS and kube-proxy. Both follow what the real controllers publish."""

import contextlib
import socket
import socketserver
import struct
import threading

from .network import NODE_ADDRESS
from .tools import repeating

DOMAIN = "cluster.local"


def resolv_conf(namespace):
    search = f"{namespace}.svc.{DOMAIN} svc.{DOMAIN} {DOMAIN}"
    return f"nameserver {NODE_ADDRESS}\nsearch {search}\noptions ndots:5\n"


def endpoints_of(service, slices):
    """Yields each pod that the Service sends to: its host name, address and ports by name."""
    own = service["metadata"]["namespace"], service["metadata"]["name"]
    for each in slices:
        metadata = each["metadata"]
        if (metadata["namespace"], metadata["labels"]["kubernetes.io/service-name"]) == own:
            ports = {port["name"]: port["port"] for port in each["ports"] or []}
            for endpoint in each["endpoints"] or []:
                if endpoint["conditions"]["ready"]:
                    yield endpoint.get("hostname"), endpoint["addresses"][0], ports


class _DnsHandler(socketserver.BaseRequestHandler):
    def handle(self):
        query, connection = self.request
        labels, end = [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode().lower())
            end += 1 + length
        address = self.server.records.get(".".join(labels))
        answer = b""
        if address and query[end + 1 : end + 3] == b"\0\1":  # Type A.
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
        flags = 0x8580 if address else 0x8583  # An answer, or no such name.
        header = query[:2] + struct.pack("!5H", flags, 1, bool(answer), 0, 0)
        connection.sendto(header + query[12 : end + 5] + answer, self.client_address)


class _Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    target = None


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        if target := self.server.target:
            with contextlib.suppress(OSError), socket.create_connection(target) as pod:
                back = threading.Thread(target=_copy, args=(pod, self.request), daemon=True)
                back.start()
                _copy(self.request, pod)
                back.join()


def _copy(source, sink):
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 20):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def cluster_services(api):
    with contextlib.ExitStack() as stack:
        dns = socketserver.UDPServer((NODE_ADDRESS, 53), _DnsHandler)
        dns.records = {}
        stack.enter_context(_serving(dns))
        proxies = {}

        def route(front, target):
            if front not in proxies:
                proxies[front] = stack.enter_context(_serving(_Proxy(front, _ProxyHandler)))
            proxies[front].target = target

        def follow():
            records, slices = {}, api.list("endpointslices")
            for service in api.list("services"):
                metadata, spec = service["metadata"], service["spec"]
                name = f"{metadata['name']}.{metadata['namespace']}.svc.{DOMAIN}"
                endpoints = list(endpoints_of(service, slices))
                if spec["clusterIP"] == "None":
                    records |= {f"{host}.{name}": address for host, address, _ in endpoints}
                    continue
                records[name] = spec["clusterIP"]
                for port in spec["ports"]:
                    targets = [(address, ports[port["name"]]) for _, address, ports in endpoints]
                    # The highest pod, so that a Service that selects more than shard 0 breaks.
                    route((spec["clusterIP"], port["port"]), max(targets, default=None))
            dns.records = records

        stack.enter_context(repeating(follow))
        yield
