"""What upgrades do to the generated Secrets, in the real API server."""

import pytest

from .release import Release
from .tools import CommandError


@pytest.fixture
def release(api, new_namespace):
    release = Release(api, new_namespace())
    yield release
    release.uninstall()


def changed(before, after):
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def test_only_what_must_change_is_generated_again(api, release):
    def upgrade(**changes):
        before = release.secrets()
        release.apply(**changes)
        return changed(before, release.secrets())

    clients = {"paramd-client", "paramd-reader"}
    assert upgrade() == {"paramd-ca", "paramd-tls", "paramd-tokens", *clients}
    assert upgrade(security={"mutualTls": True}) == clients
    assert upgrade(shards=5) == set()
    assert upgrade(clusterDomain="corp.test") == {"paramd-tls"}
    api.delete("secrets", release.namespace, "paramd-tls")
    assert upgrade() == {"paramd-tls"}
    api.delete("secrets", release.namespace, "paramd-ca")
    assert upgrade() == {"paramd-ca", "paramd-tls", *clients}


def test_an_upgrade_after_a_rotation_can_be_rolled_back(api, release):
    release.apply()
    new = "the-token-after-the-rotation"
    api.patch("secrets", release.namespace, "paramd-tokens", {"stringData": {"token": new}})
    release.apply()
    release.apply(logFormat="text")
    release.helm("rollback", "paramd")
    assert release.secrets()["paramd-tokens"]["token"] == new


def test_clients_get_the_authority_of_a_certificate_that_comes_later(api, release):
    notes = release.apply(security={"tlsSecret": "issued"})
    assert "the Secret issued is missing" in notes
    assert release.secrets().keys() == {"paramd-tokens"}

    api.create_secret(release.namespace, "issued", {"ca.crt": "A", "tls.crt": "B", "tls.key": "C"})
    assert "WARNING" not in release.apply()
    secrets = release.secrets()
    assert secrets["paramd-client"] == {"ca.crt": "A", "token": secrets["paramd-tokens"]["token"]}


def test_a_generated_secret_cannot_be_named_since_helm_would_delete_it(release):
    release.apply()
    with pytest.raises(CommandError, match="paramd-tokens is this release's own"):
        release.apply(security={"tokenSecret": "paramd-tokens"})
