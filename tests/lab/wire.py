"""A TCP relay on loopback that spoils what the server sends."""

import contextlib
import socket
import threading
import time

TRICKLE_BYTES, TRICKLE_PAUSE_S = 64, 0.05


@contextlib.contextmanager
def bad_wire(server, fault, after_bytes):
    """Yields a port to `server`. After so many bytes it does `drop`, `stall`, `trickle` or `garble`.

    A stalled wire passes nothing either way, not even a close.
    """
    sockets, stalled = [socket.create_server(("127.0.0.1", 0))], threading.Event()

    def upwards(client, upstream):
        with contextlib.suppress(OSError):
            while (data := client.recv(2**16)) and not stalled.is_set():
                upstream.sendall(data)
        if not stalled.is_set():
            _shut(upstream)

    def relay():
        with contextlib.suppress(OSError):
            while True:
                client, upstream = sockets[0].accept()[0], socket.create_connection(server)
                sockets.extend((client, upstream))
                threading.Thread(target=upwards, args=(client, upstream), daemon=True).start()
                with contextlib.suppress(OSError):
                    _downwards(upstream, client, fault, after_bytes)
                if fault == "stall":
                    stalled.set()
                    return
                _shut(client, upstream)

    threading.Thread(target=relay, daemon=True).start()
    try:
        yield sockets[0].getsockname()[1]
    finally:
        _shut(*sockets)
        for each in sockets:
            each.close()


def _downwards(upstream, client, fault, left):
    while left and (data := upstream.recv(min(left, 2**16))):
        client.sendall(data)
        left -= len(data)
    if fault == "garble":
        client.sendall(bytes(byte ^ 0x55 for byte in upstream.recv(16)))
        while data := upstream.recv(2**16):
            client.sendall(data)
    while fault == "trickle" and (data := upstream.recv(TRICKLE_BYTES)):
        client.sendall(data)
        time.sleep(TRICKLE_PAUSE_S)


def _shut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
