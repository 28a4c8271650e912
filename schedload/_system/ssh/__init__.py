"""OpenSSH as jobs, slrsh, slpolice and the doctor all use it."""
