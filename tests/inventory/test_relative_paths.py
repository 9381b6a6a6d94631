from railcheck.inventory.load import load_settings


def test_ssh_files_are_found_beside_the_inventory(tmp_path):
    (tmp_path / "site.yaml").write_text(
        "version: 1\nssh: {identity_file: key, known_hosts: /etc/hosts.known}\n"
    )
    ssh = load_settings(tmp_path / "site.yaml", {}).ssh
    assert (ssh.identity_file, ssh.known_hosts) == (str(tmp_path / "key"), "/etc/hosts.known")
