"""What the programs need from the operating system: streams, TLS, files, logging and systemd."""
