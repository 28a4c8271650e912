"""A farm with TLS and tokens."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import yaml
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

FILES = {
    "tls_cert": "farm/chooser.crt",
    "tls_key": "farm/chooser.key",
    "tokens_file": "farm/tokens.json",
}


class Secure:
    """A farm set up by `slcreds init`, but listening on loopback."""

    def __init__(self, cluster, *init_words, settings=None):
        self.cluster, self.folder = cluster, cluster.folder / "farm"
        cluster.run("init", self.folder, "--dhost", cluster.dhost, *init_words, program="slcreds")
        self.ca = str(self.folder / "ca.crt")
        self.tokens = {
            name: yaml.safe_load((self.folder / f"{name}.yaml").read_text())["token"]
            for name in ("reporter", "voucher", "client", "admin")
        }
        cluster.start_chooser(FILES | (settings or {}))
        cluster.client_settings = {"tls_ca": self.ca, "token": self.tokens["client"]}
        cluster.reporter_settings = {"tls_ca": self.ca, "token": self.tokens["reporter"]}

    def slcreds(self, *words, **options):
        config = self.folder / "chooser.yaml"
        return self.cluster.run(
            "--config", config, *words, program="slcreds", **options
        ).stdout.strip()

    def wire(self):
        return self.cluster.wire(ssl.create_default_context(cafile=self.ca))


def site_certificate(folder, *, key_usage=True, days=365, name="127.0.0.1"):
    """Make an authority and a certificate, and return the words for `slcreds init`."""
    now, keys = datetime.now(UTC), [ec.generate_private_key(ec.SECP256R1()) for _ in range(2)]
    names = [x509.Name.from_rfc4514_string(f"CN={one}") for one in ("authority", "chooser")]
    signing = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    own = [
        [x509.BasicConstraints(ca=True, path_length=None), *[signing] * key_usage],
        [x509.SubjectAlternativeName([x509.IPAddress(ip_address(name))])],
    ]
    for file, key, subject, extensions in zip(("ca", "cert"), keys, names, own, strict=True):
        validity = now - timedelta(days=9), now + timedelta(days=days)
        builder = x509.CertificateBuilder(
            names[0], subject, key.public_key(), x509.random_serial_number(), *validity
        )
        extensions.append(x509.SubjectKeyIdentifier.from_public_key(key.public_key()))
        extensions.append(x509.AuthorityKeyIdentifier.from_issuer_public_key(keys[0].public_key()))
        for one in extensions:
            builder = builder.add_extension(one, critical=isinstance(one, x509.BasicConstraints))
        (folder / file).write_bytes(builder.sign(keys[0], SHA256()).public_bytes(Encoding.PEM))
    private = keys[1].private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (folder / "key").write_bytes(private)
    return [word for file in ("ca", "cert", "key") for word in (f"--{file}", folder / file)]
