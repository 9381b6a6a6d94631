from cryptography.exceptions import InvalidTag

from railcheck.audit.transport.ssh import routes
from tests.lab.sshd import lab_sshd


def test_a_packet_garbled_right_after_the_login_is_a_dropped_connection(tmp_path, monkeypatch):
    def garbled(client, *arguments, **options):
        client.close()
        raise InvalidTag

    monkeypatch.setattr(routes.Client, "open_session", garbled)
    with lab_sshd(tmp_path) as lab:
        assert lab.run("true").failure.kind == "dropped"
