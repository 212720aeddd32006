"""Find the sockets that this process listens on, and try them as a stranger would."""

import socket
import ssl

import psutil


def listening(children=False):
    own = psutil.Process()
    family = [own, *(own.children(recursive=True) if children else [])]
    sockets = [each for process in family for each in process.net_connections()]
    return {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}


def is_answered(address, context=None):
    """Whether a request gets more than a TLS alert. Dask greets first, and HTTP replies."""
    with socket.create_connection(address, timeout=60) as plain:
        try:
            with context.wrap_socket(plain) if context else plain as connection:
                connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                return connection.recv(1) not in (b"", b"\x15")
        except (ssl.SSLError, ConnectionError):
            return False


def exposure(addresses):
    """Each one's host, and what it does with a peer that has no certificate."""
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE

    def verdict(address):
        if address[0] != "127.0.0.1":
            return "not tried"
        is_open = is_answered(address) or is_answered(address, anonymous)
        return "answers strangers" if is_open else "refuses strangers"

    return [(address[0], verdict(address)) for address in addresses]
