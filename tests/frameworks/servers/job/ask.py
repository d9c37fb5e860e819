"""Clients on real libraries. Usage: ask.py HOW KIND PORT"""

import asyncio
import sys
import threading

how, kind, port = sys.argv[1:]
url = f"http://127.0.0.1:{port}/{kind}"


def by_requests():
    import requests

    session = requests.Session()
    session.trust_env = False
    print("asking", flush=True)
    session.get(url)


async def fetch():
    import httpx

    async with httpx.AsyncClient(timeout=None, trust_env=False) as client:
        print("asking", flush=True)
        await client.get(url)


def by_httpx():
    asyncio.run(fetch())


def by_a_loop_in_a_thread():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(fetch(), loop).result()


def by_aiohttp():
    import aiohttp
    import uvloop

    async def get():
        async with aiohttp.ClientSession() as session:
            print("asking", flush=True)
            await session.get(url)

    uvloop.run(get())


def by_zeromq():
    import zmq

    requests = zmq.Context().socket(zmq.REQ)
    requests.connect(f"tcp://127.0.0.1:{port}")
    requests.send(b"")
    print("asking", flush=True)
    requests.recv()


globals()[how]()
