# The commands and the library. Every key is optional. Relative paths start at this file.

# The choosers, first choice first.
dhost: [localhost]
port: 1752

# `slcreds init` writes these. tls_ca may also be `system`.
# tls_ca: ca.crt
# token: slt_...
# token_file: ~/.config/schedload/token

# Where the link of `rschedule login --web` leads.
# web_url: https://farm.example.com

# How long a call keeps trying a chooser that has stopped answering.
timeout: 10s

# How run, batch, slrsh and slpolice reach a host.
ssh: ssh

# With false, a job has a login's environment in place of yours.
env_all: true

# More variables that follow every job: names, patterns or NAME=VALUE.
# env: [PATH, LD_LIBRARY_PATH, 'LM_*']
