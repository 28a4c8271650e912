"""Setting a farm up: `slcreds` makes its credentials, and `slsetup` puts them on a machine."""
