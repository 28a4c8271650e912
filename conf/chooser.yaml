# slchoosed. Every key is optional; the values shown are examples unless called a default.
# Relative paths start at this file. SIGHUP reloads all but listen, port, state_dir, etcd and metrics.

# Loopback by default. Any other address needs tls_cert with tokens_file, or insecure: true.
listen: [127.0.0.1]
port: 1752
# state_dir: /var/lib/schedload

# `slcreds init` writes these three, and this file with them.
# tls_cert: chooser.crt
# tls_key: chooser.key
# tokens_file: tokens.json

# Believe the user name that comes with a shared token, as during an upgrade.
# trust_stated_names: true
# How long `rschedule login` lasts; this is the default.
login_time: 30d
# With `all`, everyone sees the arguments of everyone's commands.
show_commands: own

# Of several choosers without etcd, the one that grants GPUs, counters and bookings.
# primary: chooser1

# Several choosers with the same etcd elect one leader, and keep their store there.
# etcd:
#   endpoints: [https://etcd1:2379, https://etcd2:2379, https://etcd3:2379]
#   ca: etcd-ca.crt
#   user: schedload
#   password_file: etcd-password
#   compact: true    # though others use this etcd too

# metrics: {port: 9752, listen: 127.0.0.1}
# resource_log: {path: /var/lib/schedload/resources.csv, max_size: 100M, keep: 5}

# For --use: units shared by the whole farm, and units that every host has.
counters:
  vcs: 10
  # This one leaves out seats that are taken outside schedload, as a reporter's sensor sees them.
  # verdi: {total: 4, free_field: seats_verdi_free, checkout_time: 30s, stale_after: 5m}
host_counters: {scratch: 2}

# A host joins a pool with the field pool=NAME.
pools:
  engineering: {}
  sim: {parent: engineering, rating: pack}
  gpu: {parent: engineering, lend: false}

# Users take turns in the queue. Accounts divide it between teams first.
accounts:
  verification: {weight: 200}
  nightly: {weight: 50, members: [ci], limit: {cpus: 256, gpus: 0}}
user_limit: {cpus: 512}
user_limits:
  ci: {cpus: 1024, mem: 4T}

# These are the defaults.
starvation_age: 5m
owner_silence: 30s
job_lost_after: 10m
gpu_idle_after: 15m
history: {max_age: 90d, max_size: 1G}
usage: {max_age: 400d, max_size: 256M}
memory_quantum: 0
average_weight: 0.01
max_holds_per_user: 20000
max_waiters_per_user: 10000
max_connections: 50000
handshake_timeout: 20s

# Off by default.
# queue_limit: 5000
# daily_quota: 1000
# max_reservation: 2d
# default_timeout: 4h
# max_timeout: 2d
