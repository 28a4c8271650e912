"""`slsetup ssh`: a whole farm in one user's homes. `_jobs/wrapper/setup_*` is the hosts' side."""
