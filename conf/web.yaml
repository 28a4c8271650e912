# rweb. The file and every key are optional. Relative paths start at this file.
# rweb finds the choosers through client.yaml. Restart it after changing either file.

# The default. Any address but loopback needs tls_cert with tls_key, or behind_proxy.
http: 127.0.0.1:1753

# rweb's own certificate and key, never the chooser's. `slsetup` wants a name like this for the key.
# tls_cert: web.crt
# tls_key: web.key

# Or a proxy in front provides TLS. That needs server_names.
# behind_proxy: true

# The names by which browsers reach it.
# server_names: [farm.example.com]

# Let visitors look without signing in. rweb reads for them with client.yaml's token, or this one.
# They get none of that token's rights.
# public: true
# token_file: web.token
