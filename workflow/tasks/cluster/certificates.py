"""The TLS certificate by which the parts of one local cluster know each other."""

import ssl
from datetime import UTC, datetime

from distributed import Security


def temporary_security() -> Security:
    """As `Security.temporary`, whose RSA key takes a tenth of a second to make.

    The key is kept in memory. Python loads keys only from files, so Dask writes it for that
    moment to a temporary folder that only this user can open.
    """
    # Imported here, since a job on the caller's cluster does not need them.
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ec import SECP256R1, generate_private_key
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = generate_private_key(SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "mask-workflow")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # It ends with the job, and must outlast any correction of the clock.
        .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 1, 1, tzinfo=UTC))
        .sign(key, SHA256())
    )
    pems = {
        "cert": certificate.public_bytes(Encoding.PEM).decode(),
        "key": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    }
    roles = "client", "scheduler", "worker"
    return Security(
        require_encryption=True,
        tls_ca_file=pems["cert"],
        # Dask's settings for these are meant for other certificates.
        tls_ciphers=None,
        tls_min_version=ssl.TLSVersion.TLSv1_3,
        tls_max_version=None,
        **{f"tls_{role}_{part}": pem for role in roles for part, pem in pems.items()},
    )
