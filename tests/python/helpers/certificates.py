"""Certificate authorities and tokens, as an operator would make them."""

import datetime
import ipaddress
import itertools
import secrets
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PEM = serialization.Encoding.PEM
SERVER, CLIENT = ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH
_numbers = itertools.count()


def _subject(kind):
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"{kind} {next(_numbers)}")])


def _alternative_name(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _unsigned(subject, issuer, key, days):
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=10),
        not_valid_after=now + datetime.timedelta(days=days),
    )


class Authority:
    """Fills `directory` with a daemon's files, and `client` and `reader` with callers'."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _subject("authority")
        self.ca = (
            _unsigned(self._name, self._name, self._key, days=365)
            .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
            .sign(self._key, hashes.SHA256())
            .public_bytes(PEM)
        )
        self.token, self.read_only_token = secrets.token_hex(16), secrets.token_hex(16)
        self.server = self.issue(self.directory / "server")
        self.client = self.issue(self.directory / "client", usages=[CLIENT])
        self.reader = self.issue(self.directory / "reader", usages=[CLIENT])
        (self.server / "tokens").write_text(self.token + "\n")
        (self.server / "read-only-tokens").write_text(self.read_only_token + "\n")
        (self.client / "token").write_text(self.token + "\n")
        (self.reader / "token").write_text(self.read_only_token + "\n")

    def issue(
        self,
        folder,
        hosts=("127.0.0.1",),
        days=30,
        usages=(SERVER, CLIENT),
        password=None,
        key=None,
    ):
        """Writes ca.crt, tls.crt and tls.key."""
        key = key or ec.generate_private_key(ec.SECP256R1())
        certificate = (
            _unsigned(_subject("holder"), self._name, key, days)
            .add_extension(x509.SubjectAlternativeName(map(_alternative_name, hosts)), False)
            .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        encryption = (
            serialization.BestAvailableEncryption(password)
            if password
            else serialization.NoEncryption()
        )
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "ca.crt").write_bytes(self.ca)
        (folder / "tls.crt").write_bytes(certificate.public_bytes(PEM))
        (folder / "tls.key").write_bytes(
            key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, encryption)
        )
        return folder

    def tls_args(self):
        files = {"--tls-ca": "ca.crt", "--tls-cert": "tls.crt", "--tls-key": "tls.key"}
        return [f"{flag}={self.server / name}" for flag, name in files.items()]

    def token_args(self):
        files = {"--token-file": "tokens", "--read-only-token-file": "read-only-tokens"}
        return [f"{flag}={self.server / name}" for flag, name in files.items()]

    def daemon_args(self):
        """For LocalCluster, with `credentials=authority.client`."""
        return [*self.tls_args(), *self.token_args()]
