"""Servers on real libraries. Usage: serve.py KIND TROUBLE PORT, where TROUBLE is `computes` or `stuck`."""

import asyncio
import multiprocessing
import sys
import threading

import uvicorn
import zmq
import zmq.asyncio
from aiohttp import web
from fastapi import FastAPI
from gunicorn.app.base import BaseApplication

kind, trouble, port = sys.argv[1], sys.argv[2], int(sys.argv[3])
weights = threading.Lock()
app = FastAPI()


def judge():
    while trouble == "computes":
        sum(range(10**5))
    with weights:
        return rescale()


def rescale():
    with weights:  # stuck
        return "1"


def engine(address):
    replies = zmq.Context().socket(zmq.REP)
    replies.bind(address)
    while True:
        replies.recv()
        replies.send_string(judge())


@app.get("/threaded")
def in_a_thread():
    return judge()


@app.get("/blocking")
async def on_the_loop():
    return judge()


@app.get("/awaiting")
async def in_a_task():
    if trouble == "stuck":
        await asyncio.Queue().get()  # awaits
    return await asyncio.to_thread(judge)


@app.get("/engine")
async def in_a_child():
    """The shape of vLLM: a web server, and an engine process behind ZeroMQ."""
    requests = zmq.asyncio.Context.instance().socket(zmq.REQ)
    requests.connect("ipc://engine")
    await requests.send(b"")
    return await requests.recv_string()


async def for_aiohttp(request):
    return web.Response(text=await in_a_task())


class Gunicorn(BaseApplication):
    def load_config(self):
        for name, value in {"bind": f"127.0.0.1:{port}", "workers": 2, "timeout": 0}.items():
            self.cfg.set(name, value)

    def load(self):
        return lambda environment, start_response: judge()


if __name__ == "__main__":
    if kind == "zeromq":
        engine(f"tcp://127.0.0.1:{port}")
    elif kind == "gunicorn":
        Gunicorn().run()
    elif kind == "aiohttp":
        routes = web.Application()
        routes.router.add_get("/aiohttp", for_aiohttp)
        web.run_app(routes, host="127.0.0.1", port=port)
    else:
        multiprocessing.get_context("spawn").Process(target=engine, args=("ipc://engine",), daemon=True).start()
        uvicorn.run(app, host="127.0.0.1", port=port)
