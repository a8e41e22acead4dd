"""Transfers of weights and KV blocks between nodes.

Each layer imports only from those below it:

    node                the public entry point
    weights | blocks    pulls of models and directories | fetches from live KV caches
    client | server     selection of sources | publications and leases
    net | model         addresses, authentication and connections | a model's state and memory
    manifest            identities, and descriptions of content
    lifecycle           locks, threads and closing

A connection is a group of two ranks, so it has a group's self-test, rails and failover. The reader
is rank 0 and the source is rank 1.
"""
