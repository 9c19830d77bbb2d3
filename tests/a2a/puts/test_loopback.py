"""The plugin of the GPU tests, called as NCCL calls it, but on host memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np

NET = {"listen": 4, "connect": 5, "accept": 6, "send": 10, "receive": 11, "test": 13, "close": 14}
GIN = {"listen": 4, "connect": 5, "register": 7, "close": 11, "put": 14}
HOST, INCREMENT = 1, 1


def caller(plugin, symbol, places):
    table = (c_void_p * 19).in_dll(ctypes.CDLL(plugin), symbol)

    def call(name, *arguments):
        words = [a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments]
        assert ctypes.CFUNCTYPE(c_int, *[c_void_p] * len(words))(table[places[name]])(*words) == 0

    def made(name, *arguments, after=()):
        out = c_void_p()
        call(name, *arguments, byref(out), *after)
        return out

    return call, made


def eventually(done):
    end = time.monotonic() + 30
    while not done():
        assert time.monotonic() < end


def test_messages_keep_their_order_and_their_sizes(plugin):
    (call, made), address = caller(plugin, "ncclNetPlugin_v11", NET), np.zeros(128, np.uint8)
    listener = made("listen", 0, 0, address)
    sender, receiver = (
        made("connect", 0, 0, address, after=[0]),
        made("accept", listener, after=[0]),
    )
    sent = [np.random.default_rng(size).integers(0, 256, size, np.uint8) for size in (2**23, 0, 5)]
    got, sizes = np.zeros((3, 2**23), np.uint8), []
    requests = [made("send", sender, one, len(one), 0, 0, 0) for one in sent]
    for room in got:
        place = byref(c_void_p(room.ctypes.data)), byref(c_size_t(len(room)))
        requests.append(made("receive", receiver, 1, *place, 0, 0, 0))
    for request in requests:
        done, size = c_int(), c_int()
        eventually(lambda: call("test", request, byref(done), byref(size)) or done.value)  # noqa: B023
        sizes.append(size.value)
    assert sizes == [2**23, 0, 5] * 2
    assert all(np.array_equal(one, room[: len(one)]) for one, room in zip(sent, got, strict=True))
    call("close", sender), call("close", receiver)


def test_a_signal_follows_its_bytes(plugin):
    (call, made), addresses = caller(plugin, "ncclGinPlugin_v11", GIN), np.zeros((2, 128), np.uint8)
    listeners = [made("listen", 0, 0, address) for address in addresses]
    handles = (c_void_p * 2)(*(address.ctypes.data for address in addresses))
    with ThreadPoolExecutor(2) as threads:
        rails = [*threads.map(lambda n: made("connect", 0, handles, 2, n, listeners[n]), (0, 1))]
    windows = np.random.default_rng(0).integers(0, 256, (2, 10 * 2**20), np.uint8)
    signals, before, size = np.zeros((2, 4), np.uint64), windows.copy(), 9 * 2**20
    (window, signal), _ = (
        [made("register", rail, one, one.nbytes, HOST, 0, byref(c_void_p())) for one in memory]
        for rail, *memory in zip(rails, windows, signals, strict=True)
    )
    for _ in range(2):
        made("put", rails[0], 16, window, size, 32, window, 1, 24, signal, 0, INCREMENT)
    eventually(lambda: signals[1, 3] == 2)
    before[1, 32 : 32 + size] = before[0, 16 : 16 + size]
    assert np.array_equal(windows, before) and signals.sum() == 2
    call("close", rails[0]), call("close", rails[1])
