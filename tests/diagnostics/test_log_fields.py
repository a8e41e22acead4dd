"""The fields of log records, and the causes that they name."""

import logging.handlers

from harness import load


def record_logs(ctx):
    ctx.handler = logging.handlers.BufferingHandler(1000)
    logging.getLogger("allrail").addHandler(ctx.handler)


def wait_for_record(ctx, event, rail=None):
    def find_records():
        return [
            record
            for record in ctx.handler.buffer
            if record.event == event and rail in (None, record.rail)
        ]

    ctx.wait_until(find_records)
    record = find_records()[0]
    return record.rank, record.peer, record.cause


def test_faults_are_logged_with_their_causes(network):
    ranks = network.add_rails(3).spawn_ranks()
    ranks.run(record_logs)
    ranks.start_group(transport="tcp")
    network.run_shell(1, "ip link set rail2 down")
    ranks.run(load.start_collectives)
    assert ranks.run(wait_for_record, "rail_down", "rail2") == [
        (0, 1, "carrier_lost"),
        (1, 0, "interface_down"),
    ]
    assert "Cause: rail2 has lost its carrier" in str(ranks.get_logs(on=[0]))
    assert network.reset_connections(1, "198.18.0.2")
    assert ranks.run(wait_for_record, "rail_down", "rail0", on=[0]) == [(0, 1, "peer_closed")]
    network.run_shell(1, "ip link set rail1 mtu 600")
    network.drop_packets(1, "rail1")
    assert ranks.run(wait_for_record, "rail_down", "rail1", on=[1]) == [(1, 0, "mtu")]
    ranks.processes[1].kill()
    assert ranks.run(wait_for_record, "peer_error", on=[0]) == [(0, 1, None)]
