"""The kubelet's three gRPC probes, at the periods and thresholds that the pod asks for."""

import time

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc


def is_serving(address, probe):
    """In plaintext, without credentials, on a new connection."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    request = health_pb2.HealthCheckRequest(service=probe["grpc"]["service"])
    with grpc.insecure_channel(f"{address}:{probe['grpc']['port']}", options) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(request, probe["timeoutSeconds"])
        except grpc.RpcError:
            return False
    return answer.status == health_pb2.HealthCheckResponse.SERVING


class _Probe:
    def __init__(self, address, spec, verdict):
        self._address, self._spec = address, spec
        self._due = self._failures = 0
        self._verdict = verdict if spec else True

    def verdict(self):
        if self._spec and time.monotonic() >= self._due:
            self._due = time.monotonic() + self._spec["periodSeconds"]
            self._failures = 0 if is_serving(self._address, self._spec) else self._failures + 1
            if self._failures == 0 or self._failures >= self._spec["failureThreshold"]:
                self._verdict = self._failures == 0
        return self._verdict


class Probes:
    """Of one run of a container."""

    def __init__(self, address, container):
        self._startup = _Probe(address, container.get("startupProbe"), None)
        self._liveness = _Probe(address, container.get("livenessProbe"), True)
        self._readiness = _Probe(address, container.get("readinessProbe"), False)
        self.started = self.ready = self.failed = False

    def update(self):
        if not self.started:
            verdict = self._startup.verdict()
            self.started, self.failed = verdict is True, verdict is False
        if self.started:
            self.failed = not self._liveness.verdict()
            self.ready = self._readiness.verdict()
