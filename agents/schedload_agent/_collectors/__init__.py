"""Everything that measures the host. Collectors publish fields to `_state.HostState`.

The reporter starts four of them: `machine`, `gpus`, `filesystems` and `sensors`. The other
modules serve those. None of them imports the daemon or its uplink.
"""
