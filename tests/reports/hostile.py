"""A run in which every text that a node or a file controls tries to be more than text."""

import msgspec

from railcheck.fakes.sim.cluster import Cluster
from railcheck.fakes.sim.simulator import plant
from tests.judging import judge_cluster

HOSTILE = (
    '=1+1"</script><img src=x onerror=alert(1)>[bold]a[/bold] [b](http://example.invalid) `|` {{7*7}} \\'
    "\x1b[2J\x9b31m\x07\r\nPASS forged\u202e\x00]]>"
)


def hostile_results():
    cluster = Cluster(3)
    plant(cluster.machines[0], "powersave-governor")
    results = judge_cluster(cluster)
    escaped = msgspec.json.encode(HOSTILE)[1:-1]
    document = msgspec.json.encode(results)
    for word in (b"gpu001", b"powersave", b"mlx5_3", b"Simulated"):
        document = document.replace(word, escaped)
    results = msgspec.json.decode(document, type=type(results))
    results.notes.append(HOSTILE)
    results.unrecognised.append(HOSTILE)
    return results
