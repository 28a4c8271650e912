# slreportd's configuration: /etc/schedload/reporter.yaml. Every key may be left out.
# SIGHUP (`systemctl reload slreportd`) reads it again. A relative path starts at this file.

# The choosers, first choice first. The reporter feeds all of them.
dhost: [localhost]
port: 1752

# For a chooser that wants credentials.
# tls_ca: ca.pem
# token_file: reporter.token

# For a login machine: vouch for its users, and report no host.
# vouch_only: true

# For `rschedule login --owner`: a client.yaml with the shared token, for any user here who asks.
# invitation: client.yaml

# The longest gap between reports, 1 to 60 s. A change of load is sent at once whatever this is.
interval: 1

# How often the process table is read, for `rschedule top` and `rschedule loads`.
process_interval: 10s

# When less memory than this is available, the job that is furthest over its request is ended.
# A size or a percentage; 0 turns this off. The default is the smaller of 2% and 1G.
# memory_reserve: 1G

# Const fields. They beat what is measured, and `field=value` words on the command line beat them.
fields:
  reservable: true          # `rschedule reserve` may take this host
  class_build: true         # `rschedule best --class build` may pick it
  # load_limit: 8           # take no work past this load
  # rating_mult: 2          # above 1 makes the host less attractive
  # address: 192.0.2.7      # what ssh connects to, if not the host name
  # pool: regress
  # counter_scratch: 2      # two `--use scratch=1` at a time on this host

# Each gives fs_NAME_size, fs_NAME_free and fs_NAME_pct. A plain list of paths works too.
filesystems:
  root: /
  # scratch: /mnt/local/scratch

# Programs that print `key=value` lines. agents/sensors/ in the source has these two.
# sensors:
#   logins:
#     command: [/usr/local/libexec/schedload/logins, 15]
#     interval: 1m
#   licences:
#     command: [/usr/local/libexec/schedload/flexlm, 27000@licences.example, vcs, verdi]
#     interval: 30s
#     timeout: 20s

# Report a resource with no machine behind it, such as a licence. Give it a `hostname` field.
fake: false

# Where reservations and other stored fields are kept. The default is stored-HOSTNAME.json in the
# state directory.
# stored_filename: /var/lib/schedload/stored.json
