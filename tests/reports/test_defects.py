import csv
import io

import pytest

from railcheck.fakes.sim.cluster import Cluster
from railcheck.fakes.sim.simulator import inventory_of, plant
from railcheck.inventory.model import Inventory
from railcheck.reports.formats import render
from tests.judging import judge_cluster
from tests.reports.hostile import hostile_results


def defects(results):
    return list(csv.DictReader(io.StringIO(render(results, "defects"))))


def only_defect(fault):
    cluster = Cluster(4)
    plant(cluster.machines[1], fault)
    (row,) = defects(judge_cluster(cluster))
    assert row["evidence"] and row["fix"] and row["source"] == "simulated"
    return row


@pytest.mark.parametrize(
    ("fault", "part", "serial", "slot", "port"),
    [
        ("gpu-pcie-gen3", "gpu", "1650000001004", "module 5", ""),
        ("gpu-overheating", "gpu", "1650000001006", "module 7", ""),
        ("nic-firmware-crash", "nic", "0xa088c20300000110", "84", "mlx5_4/1"),
        ("cable-dirty", "cable", "MT24000001FT04", "84", "mlx5_4/1"),
        ("dimm-corrected-errors", "dimm", "80CE00000102", "CPU0_DIMM_C1", ""),
        ("fabric-manager-stopped", "system", "SYS0000001", "", ""),
    ],
)
def test_a_root_cause_names_its_part(fault, part, serial, slot, port):
    row = only_defect(fault)
    names = ("node", "system_serial", "part", "serial", "slot", "port")
    assert [row[name] for name in names] == ["gpu002", "SYS0000001", part, serial, slot, port]


def test_a_cable_is_named_with_both_of_its_ends():
    row = only_defect("symbol-errors")
    assert row["switch_ports"] == "leaf-01-r4 port 2 (GUID 0xfc6a1c0300000140)"
    assert row["other_parts"] == "nic mlx5_4 serial 0xa088c20300000110"
    row = only_defect("narrow-uplink")
    assert (row["part"], row["serial"]) == ("fabric", "")
    assert "leaf-01-r1 port 33" in row["switch_ports"] and "spine-01 port 3 " in row["switch_ports"]


def test_symptoms_stand_beside_their_cause_and_a_lost_gpu_borrows_no_serial():
    row = only_defect("gpu-off-the-bus")
    assert (row["check"], row["part"], row["serial"]) == ("gpu.count", "gpu", "")
    assert "gpu.xid" in row["symptoms"]


def test_what_is_waived_is_not_charged_to_the_vendor():
    cluster = Cluster(4)
    plant(cluster.machines[1], "cable-dirty")
    waiver = {"check": "rdma.cable", "reason": "ours", "expires": "2099-01-01"}
    document = inventory_of(cluster).model_dump(mode="json", exclude_defaults=True) | {"waivers": [waiver]}
    assert defects(judge_cluster(cluster, Inventory.model_validate(document))) == []


def test_no_cell_is_a_formula():
    rows = defects(hostile_results())
    assert rows and not [cell for row in rows for cell in row.values() if cell.startswith("=")]
