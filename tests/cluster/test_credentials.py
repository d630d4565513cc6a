"""What upgrades do to the generated Secrets, in the real API server."""

import re
import shutil

import pytest

from .release import CHART, Release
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


def test_no_rollback_brings_back_a_removed_token_or_authority(api, release):
    release.apply()
    new = "the-token-after-the-rotation"
    api.patch("secrets", release.namespace, "paramd-tokens", {"stringData": {"token": new}})
    api.delete("secrets", release.namespace, "paramd-ca")
    release.apply()
    rotated = release.secrets()
    assert rotated["paramd-tokens"]["token"] == rotated["paramd-client"]["token"] == new
    release.helm("rollback", "paramd", "1")
    assert release.secrets() == rotated


def test_clients_get_the_authority_of_a_certificate_that_comes_later(api, release):
    notes = release.apply(security={"tlsSecret": "issued"})
    assert "the Secret issued is missing" in notes
    assert release.secrets().keys() == {"paramd-tokens"}

    api.create_secret(release.namespace, "issued", {"ca.crt": "A", "tls.crt": "B", "tls.key": "C"})
    assert "WARNING" not in release.apply()
    secrets = release.secrets()
    assert secrets["paramd-client"] == {"ca.crt": "A", "token": secrets["paramd-tokens"]["token"]}


def test_a_secret_that_is_in_a_revision_outlasts_the_upgrade_that_takes_it_out(
    api, release, tmp_path
):
    chart = shutil.copytree(CHART, tmp_path / "paramd")
    template = chart / "templates/secrets.yaml"
    template.write_text(re.sub(r" +helm.sh/(hook|resource-policy): .*\n", "", template.read_text()))
    release.helm("install", "paramd", chart)
    before = release.secrets()
    with pytest.raises(CommandError, match="paramd-tokens is this release's own"):
        release.apply(security={"tokenSecret": "paramd-tokens"})
    release.apply()
    assert release.secrets() == before


def test_a_strangers_secret_is_not_replaced(api, release):
    release.apply(security={"enabled": False})
    api.create_secret(release.namespace, "paramd-client", {"token": "mine"})
    with pytest.raises(CommandError, match="paramd-client exists, and is not this release's"):
        release.apply(security={"enabled": True})
    assert release.secrets() == {"paramd-client": {"token": "mine"}}
