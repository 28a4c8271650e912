"""The chooser's store, in SQLite or etcd."""
